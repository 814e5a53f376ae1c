"""The flags that a launched server needs for its model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_rl.rollout.sglang.quantization import without_quantization
from megatron_rl.rollout.sglang.served_config import (
    OVERRIDES,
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


def with_model_flags(flags: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the user's flags, which win, and ours. Refuse a model that SGLang would serve as another."""
    options = served_options(folder, flags)
    text, ours = text_options(options), missing_options(options)
    if flags.get("load_format") == "dummy":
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
