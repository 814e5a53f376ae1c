"""Turn peft's `LoraConfig` into plain values that pickle and print, refusing by name what is not implemented."""

import dataclasses
import math
from typing import Any

from megatron_rl.errors import InputError, suggest

_IMPLEMENTED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "task_type"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_LABELS = {"base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping"}
_MAX_RANK = 2**16
_CHOICES = {"init_lora_weights": (True, False, "gaussian"), "task_type": ("CAUSAL_LM",)}


def lora_arguments(given: Any) -> dict[str, Any]:
    """From a `LoraConfig` or a dict of its arguments, return those that differ from peft's defaults."""
    from peft import LoraConfig

    if isinstance(given, dict):
        known = [field.name for field in dataclasses.fields(LoraConfig)]
        if unknown := [str(key) for key in given if key not in known]:
            raise InputError(" ".join(f"Unknown key {key!r}. {suggest(key, known)}" for key in unknown))
        try:
            given = LoraConfig(**given)
        except (TypeError, AttributeError) as error:
            raise InputError(f"peft refuses these LoRA options: {error}") from error
    if type(given) is not LoraConfig:
        raise InputError(f"Give a peft.LoraConfig, a dict of its arguments or a folder, not {type(given).__name__}.")
    defaults = LoraConfig().to_dict()
    changed = {key: value for key, value in given.to_dict().items() if key not in _LABELS and value != defaults[key]}
    for key, value in changed.items():
        if key not in _IMPLEMENTED or value not in _CHOICES.get(key, [value]):
            allowed = " or ".join(map(repr, _CHOICES.get(key, [defaults[key]])))
            raise InputError(f"LoRA with {key}={value!r} is not supported. Use {key}={allowed}.")
    for rank in (given.r, *_values("rank_pattern", given.rank_pattern)):
        if isinstance(rank, bool) or not isinstance(rank, int) or not 0 < rank <= _MAX_RANK:
            raise InputError(f"LoRA's r={rank!r} must be a positive integer, of at most {_MAX_RANK:,}.")
    for alpha in (given.lora_alpha, *_values("alpha_pattern", given.alpha_pattern)):
        if isinstance(alpha, bool) or not (isinstance(alpha, int | float) and math.isfinite(alpha)):
            raise InputError(f"LoRA's lora_alpha={alpha!r} must be a finite number.")
    return {key: sorted(value) if isinstance(value, set) else value for key, value in changed.items()}


def _values(option: str, pattern: Any) -> list[Any]:
    if not isinstance(pattern, dict | None):
        raise InputError(f"LoRA's {option} must map the names of modules to numbers.")
    return list(pattern.values()) if pattern else []
