"""One step of a tiny MoE on real workers, against the gradient that transformers gives on the CPU in fp32."""

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, WorkerConfig, WorkerGroup
from megatron_rl.doctor.packages import is_installed
from megatron_rl.losses import SFTLoss
from megatron_rl.terminal import without_passwords
from megatron_rl.testing import fixtures, reference
from megatron_rl.testing.ranks import PROBE_OPTIMIZER, probe_step
from megatron_rl.trainer.config_file import apply_overrides, describe

# Of one tensor's gradient. bf16 has 8 bits, and its rounding adds up over the layers.
TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-1}
_OPTIONS = ("parallel.", "device=", "model.layers=", "model.recompute=", "moe.dispatcher=", "moe.experts=")


def worker_configs(folder: Path, overrides: Sequence[str]) -> dict[str, WorkerConfig]:
    """Without overrides, use TP and EP over all the machine's GPUs, or one rank if it has fewer than two."""
    if refused := [override for override in overrides if not override.startswith(_OPTIONS)]:
        shown = without_passwords(refused[0])
        raise InputError(f"doctor does not take {shown!r}. It takes {', '.join(f'{o}...' for o in _OPTIONS)}")
    tree: dict[str, Any] = {
        "model": {"path": folder / "model"},
        "optimizer": PROBE_OPTIMIZER,
        "packing": {"max_tokens": 48},
    }
    apply_overrides(tree, overrides)
    if (pairs := torch.cuda.device_count() // 2) and "parallel" not in tree and tree.get("device") != "cpu":
        tree["parallel"] = {"tp": 2, "ep": 2, "dp": pairs}
    # Transformer Engine rounds fp32 products to TF32, and DeepEP has no fp32.
    plain = {"model": tree["model"] | {"dtype": "float32", "layers": "local"}, "moe": {}}
    try:
        return {"float32": WorkerConfig.model_validate(tree | plain), "bfloat16": WorkerConfig.model_validate(tree)}
    except ValidationError as error:
        raise InputError(f"The overrides are not valid:\n{describe(error)}") from None


def transformer_engine_config(base: WorkerConfig, device: str) -> WorkerConfig | None:
    """Return `base` on Transformer Engine's layers, unless they cannot run here or `base` names its layers."""
    if device != "cuda" or base.model.layers != "auto" or not is_installed("transformer-engine"):
        return None
    return base.model_copy(update={"model": base.model.model_copy(update={"layers": "transformer_engine"})})


class Probe:
    """Saves the model in `folder`. Later runs replay the first one's routes, which rounding could change."""

    def __init__(self, folder: Path) -> None:
        self._loss = SFTLoss()
        with contextlib.redirect_stderr(io.StringIO()):  # transformers' progress bars
            model = _tiny_moe()
            model.save_pretrained(folder / "model")
            self._samples = fixtures.make_samples(model, self._loss)
            # A saved model has the checkpoint's names, which are not those of its parameters.
            model.load_state_dict(reference.gradient(model, None, self._loss, self._samples, skip=False))
            model.save_pretrained(folder / "gradient")
        self._wanted = load_file(folder / "gradient" / "model.safetensors")

    def error(self, config: WorkerConfig) -> tuple[float, str]:
        """Return the largest relative error of any tensor's gradient, and that tensor's name."""
        on_ray = config.parallel.world_size > 1 or "RAY_ADDRESS" in os.environ
        with WorkerGroup(config, timeout=600) if on_ray else MegatronWorker(config) as worker:
            if self._samples[0].routed_experts is None:
                routes = worker.compute_logps(self._samples, return_routes=True)[1]
                self._samples = [s.replace(routed_experts=r) for s, r in zip(self._samples, routes, strict=True)]
            _, found = probe_step(worker, self._samples, self._loss)
        return reference.largest_error(found, self._wanted)


def _tiny_moe() -> Any:
    """It divides by up to 8 for TP and EP, and 4 for PP. Its weights are exact in bf16."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        vocab_size=fixtures.VOCAB_SIZE,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        mlp_only_layers=[0],
        initializer_range=0.05,
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = Qwen3MoeForCausalLM(config).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model
