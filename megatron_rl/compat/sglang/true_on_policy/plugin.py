"""Put the exact kernels into one of SGLang's scheduler processes, which are the only ones that run the model.

SGLang's own registry of hooks only logs a hook that fails, and then serves its own kernels. So these patches are made
directly, and any failure ends the server. A server reports the mode only from a scheduler that has them all.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any

import torch
from sglang.srt.layers import logprob_processor
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.sampler import Sampler
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor import model_runner
from sglang.srt.models import llama, qwen3, qwen3_moe
from torch import Tensor

from megatron_rl.compat.sglang.true_on_policy.attention import ExactAttention
from megatron_rl.compat.sglang.true_on_policy.layers import run_layers
from megatron_rl.compat.sglang.true_on_policy.options import DTYPES
from megatron_rl.errors import InputError
from megatron_rl.kernels.exact.choice import choose_exact_kernels
from megatron_rl.kernels.exact.logprobs import apply_temperature, log_softmax
from megatron_rl.kernels.exact_coverage import check_coverage
from megatron_rl.patching import patched

_DECODERS = {
    llama.LlamaForCausalLM: llama.LlamaModel,
    qwen3.Qwen3ForCausalLM: qwen3.Qwen3Model,
    qwen3_moe.Qwen3MoeForCausalLM: qwen3_moe.Qwen3MoeModel,
}


@contextmanager
def exact_kernels() -> Iterator[None]:
    runner = model_runner.ModelRunner
    patches: list[tuple[Any, str, Any]] = [
        *((decoder, "forward", run_layers) for decoder in _DECODERS.values()),
        (torch_native_backend, "TorchNativeAttnBackend", ExactAttention),
        (LogitsProcessor, "_compute_lm_head", _logits),
        (logprob_processor, "compute_row_log_normalizer", _log_norm),
        (Sampler, "forward", partialmethod(_sample, Sampler.forward)),
        # On a CPU, SGLang would pad the heads and the MLPs for its own kernels. That changes the lengths of the sums.
        (model_runner, "adjust_config_with_unaligned_cpu_tp", lambda config, *_, **__: config),
        (runner, "load_model", partialmethod(_load_model, runner.load_model)),
        (Scheduler, "get_init_info", partialmethod(_describe, Scheduler.get_init_info)),
    ]
    with ExitStack() as undo:
        for owner, name, value in patches:
            undo.enter_context(patched(owner, **{name: value}))
        yield


def _logits(processor: Any, hidden: Tensor, head: Any, *_: Any, **__: Any) -> Tensor:
    """Return this rank's part of the vocabulary. SGLang gathers the parts, and drops the padding."""
    return choose_exact_kernels(hidden.device).linear(hidden, head.weight, dtype=torch.float32)


def _log_norm(logits: Tensor) -> tuple[Tensor, Tensor]:
    """For a prompt's log-probs. SGLang subtracts the two results in the order of `normalized`."""
    return choose_exact_kernels(logits.device).log_norm(logits, None)


def _sample(
    sampler: Any,
    draw: Callable[..., Tensor],
    output: Any,
    info: Any,
    return_logprob: bool,
    top_counts: list[int],
    token_ids: list[list[int]],
    positions: Tensor,
) -> Tensor:
    """SGLang still draws the tokens, from the same logits at the same temperatures. It overwrites the logits."""
    logits, logprobs = output.next_token_logits, None
    if return_logprob:
        logprobs = log_softmax(
            choose_exact_kernels(logits.device), apply_temperature(logits.clone(), info.temperatures)
        )
    tokens = draw(sampler, output, info, False, top_counts, token_ids, positions)
    if logprobs is not None:
        sampler.output_logprob_processor.compute_logprobs(logprobs, top_counts, token_ids, tokens).write_output_to(
            output
        )
    return tokens


def _load_model(runner: Any, load: Callable[[Any], None]) -> None:
    served = runner.model_config
    check_coverage(served.hf_config)
    if runner.device not in ("cpu", "cuda") or torch.version.hip:
        raise InputError("True On-Policy mode runs only on a CPU or on NVIDIA's GPUs.")
    if served.quantization:  # a file beside config.json may ask for it
        raise InputError(f"True On-Policy mode cannot serve a model in {served.quantization}. Serve a bf16 copy.")
    if str(served.dtype).removeprefix("torch.") not in DTYPES:
        raise InputError(f"True On-Policy mode does not cover {served.dtype}. Set --dtype to the trainer's dtype.")
    load(runner)
    if type(runner.model) not in _DECODERS:
        raise InputError(
            f"True On-Policy mode covers Llama, Qwen3 and Qwen3-MoE, but not {type(runner.model).__name__}."
        )


def _describe(scheduler: Any, describe: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """The server adds the result to its /server_info."""
    if not isinstance(backend := scheduler.tp_worker.model_runner.attn_backend, ExactAttention):
        raise InputError(f"SGLang chose {type(backend).__name__} in place of True On-Policy mode's attention.")
    if scheduler.max_req_len > (longest := choose_exact_kernels(torch.device(backend.device)).longest):
        raise InputError(f"True On-Policy mode takes {longest} tokens at most on this device. Lower --context-length.")
    return describe(scheduler) | {"true_on_policy": True}
