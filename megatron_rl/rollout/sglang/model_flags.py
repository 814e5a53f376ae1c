"""The flags that a launched server needs for its model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.sigmoid_moe import has_fp32_routers
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.fp8 import check_fp8_flags, with_fp8_flags
from megatron_rl.rollout.sglang.quantization import (
    launch_quantization,
    quantized_by_checkpoint,
    quantized_by_flag,
    without_quantization,
)
from megatron_rl.rollout.sglang.served_config import (
    AS_DEEPSEEK,
    OVERRIDES,
    check_divides_experts,
    check_servable,
    in_text_config,
    merged,
    missing_options,
    overrides_of,
    served_options,
    text_options,
)

# These can leave their towers out, which a rollout never uses.
_TOWERS_OPTIONAL = ("qwen3_5", "qwen3_5_moe", "gemma4")


def with_model_flags(flags: Mapping[str, Any], folder: Path, quantization: str | None = None) -> dict[str, Any]:
    """Return the user's flags, which win, and ours. Refuse a model that SGLang would serve as another.

    Args:
        quantization: From `launch_quantization`. With it, `flags` must have the server's parallel sizes.
    """
    if quantization:
        flags = with_fp8_flags(flags, folder)
    options = served_options(folder, flags)
    text, ours = text_options(options), missing_options(options)
    if flags.get("load_format") == "dummy" and not quantization:
        ours = merged(ours, without_quantization(options))
    if options.get("model_type") in _TOWERS_OPTIONAL:
        ours["language_model_only"] = True
    if flags.get("enable_return_routed_experts") and text.get("enable_moe_block"):
        ours = merged(ours, in_text_config(options, {"num_experts_per_tok": text.get("top_k_experts")}))
    if options.get("model_type") == "gpt_oss" and flags.get("dtype") not in (None, "auto"):
        ours["dtype"] = None  # otherwise its attention and its routers take the config's, whatever the flag says
    ours = merged(ours, overrides_of(flags))
    check_servable(merged(options, ours), flags.get("context_length"), "SGLang")
    # Kimi's tokenizer and processor are code in its checkpoint, and an engine sends only token ids.
    is_kimi = options.get("model_type") in ("kimi_k2", "kimi_k25")
    defaults = {"skip_tokenizer_init": True, "disable_multimodal": True} if is_kimi else {}
    return {**defaults, **flags, **({OVERRIDES: ours} if ours else {})}


def with_router_dtype(flags: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Keep SGLang from rounding the routers that the trainer holds in fp32. This opens the trainer's weight files."""
    options = served_options(folder, flags)
    try:
        is_wide = options.get("model_type") in AS_DEEPSEEK and has_fp32_routers(HFCheckpoint(str(folder)).open())
    except InputError:  # a server may start empty or from other files, and whoever does read these names the fault
        return flags
    ours = in_text_config(options, {"router_fp32": True})
    return flags | {OVERRIDES: merged(ours, overrides_of(flags))} if is_wide else flags


def check_launchable(
    flags: Mapping[str, Any], folder: Path, quantization: str | None, *, adapter_only: bool
) -> str | None:
    """Refuse to launch rollout servers that could take no weights. Return `fp8` if they will be in block FP8.

    Args:
        flags: The user's, with the server's parallel sizes and `true_on_policy`.
    """
    if flag := quantized_by_flag(flags):
        raise InputError(
            f"rollout.sglang.flags has {flag}, but a server that quantizes its own weights takes no updates. Remove "
            "that flag. For FP8 rollouts, set rollout.sglang.quantization=fp8."
        )
    check_divides_experts(served_options(folder, flags).get("model_type"), flags, "SGLang")
    quantization = launch_quantization(folder, flags, quantization)
    flags = with_model_flags(flags, folder, quantization)
    if quantization:
        check_fp8_flags(flags, folder)
    elif how := quantized_by_checkpoint(folder, flags):
        raise InputError(
            f"The sampler would load model.path quantized ({how}), and could then take no weights. Set "
            "rollout.sglang.flags.load_format=dummy, so that SGLang starts unquantized and gets its weights "
            "from the trainer, or train from a bf16 copy, which save_hf writes."
        )
    if adapter_only and flags.get("load_format") == "dummy":
        cause = "quantization=fp8 and a checkpoint that is not in FP8" if quantization else "load_format=dummy"
        raise InputError(f"With {cause} the servers have no base for adapter_only. Remove one of them.")
    return quantization
