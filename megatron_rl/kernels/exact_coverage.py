"""What True On-Policy mode covers. Anything else could give unequal log-probs, so it is refused by name."""

import math
from typing import Any

from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError
from megatron_rl.kernels.exact.interface import RANK_COUNTS, WIDEST_HEAD
from megatron_rl.kernels.exact.rope import ROPE_TYPES


def check_coverage(hf: Any, worker: WorkerConfig | None = None, longest: float = math.inf) -> None:
    """Refuse a transformers config, or the options of a worker that trains it.

    Args:
        longest: The most tokens that the worker's exact kernels take in a sequence.
    """
    problems = _of_model(hf) + ([] if worker is None else _of_worker(worker, longest))
    if problems:
        raise InputError(f"true_on_policy does not cover {'; '.join(problems)}. Change that, or turn the mode off.")


def _uncovered(options: dict[str, Any], covered: dict[str, tuple[Any, ...]]) -> list[str]:
    """An option that is absent or None is off."""
    return [
        f"{name}={options[name]!r} (covered: {', '.join(map(repr, values))})"
        for name, values in covered.items()
        if options.get(name) not in (None, *values)
    ]


def _of_model(hf: Any) -> list[str]:
    options = hf.to_dict()
    if other_family := _uncovered(options, {"model_type": ("llama", "qwen3", "qwen3_moe")}):
        return other_family
    covered = {
        "rope_type": ROPE_TYPES,
        "partial_rotary_factor": (1,),
        "hidden_act": ("silu",),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "sliding_window": (None,),
        "is_causal": (True,),
    }
    problems = _uncovered(options | hf.rope_parameters, covered)
    if options.get("quantization_config"):
        problems.append("a quantized checkpoint (convert it with save_hf)")
    if (head := options.get("head_dim") or hf.hidden_size // hf.num_attention_heads) > WIDEST_HEAD:
        problems.append(f"head_dim={head} (covered: up to {WIDEST_HEAD})")
    # The experts' backward pass needs rows of whole 16-byte words.
    widths = ("hidden_size", "moe_intermediate_size") if hf.model_type == "qwen3_moe" else ()
    return problems + [f"{name}={options[name]} (covered: multiples of 8)" for name in widths if options[name] % 8]


def _of_worker(config: WorkerConfig, longest: float) -> list[str]:
    sections = config.model_dump(include={"model", "parallel", "moe"})
    options = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    covered = {
        "model.fp8": (None,),
        "model.layers": ("auto", "local"),
        "parallel.tp": RANK_COUNTS,
        "parallel.etp": (1,),
        "moe.dispatcher": ("alltoall",),
        "moe.experts": ("grouped",),
    }
    problems = _uncovered(options, covered) + ([] if config.lora is None else ["lora"])
    if (tokens := config.packing.max_tokens * config.parallel.cp) > longest:
        problems.append(f"packing.max_tokens x parallel.cp = {tokens} (covered on this device: up to {longest})")
    return problems
