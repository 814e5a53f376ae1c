"""Turn peft's `LoraConfig` into plain values that pickle and print, refusing by name what is not implemented."""

import dataclasses
import math
from typing import Any

from megatron_rl.errors import InputError, suggest

_IMPLEMENTED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "task_type"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# Whether these do anything depends on the model, so `PeftTargets` refuses them where they do.
_BY_MODEL = {"bias", "modules_to_save", "ensure_weight_tying"}
_NO_EFFECT = {
    *("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping", "runtime_config"),
    # These are for other kinds of layer, or for initializations that are refused themselves.
    *("fan_in_fan_out", "megatron_config", "megatron_core", "use_qalora", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_MAX_RANK = 2**16
_INITS = (True, False, "gaussian")


def lora_arguments(given: Any, remedy: str | None = None) -> dict[str, Any]:
    """From a `LoraConfig` or a dict of its arguments, return those that make a difference to peft's defaults."""
    from peft import LoraConfig

    if isinstance(given, dict):
        known = [field.name for field in dataclasses.fields(LoraConfig)]
        if unknown := [str(key) for key in given if key not in known]:
            raise InputError(" ".join(f"Unknown key {key!r}. {suggest(key, known)}" for key in unknown))
        try:
            given = LoraConfig(**{key: value for key, value in given.items() if key not in _NO_EFFECT})
        except (TypeError, AttributeError, ValueError, ImportError) as error:
            raise InputError(f"peft refuses these LoRA options: {error}") from error
    if type(given) is not LoraConfig:
        raise InputError(f"Give a peft.LoraConfig, a dict of its arguments or a folder, not {type(given).__name__}.")
    defaults = LoraConfig().to_dict()
    changed = {
        key: value
        for key, value in given.to_dict().items()
        if key not in _NO_EFFECT and value != defaults[key] and (value or key in _IMPLEMENTED)
    }
    if "task_type" in changed:  # it only chooses the class that wraps the model
        changed["task_type"] = "CAUSAL_LM"
    for key, value in changed.items():
        allowed = (
            _INITS if key == "init_lora_weights" else [value if key in _IMPLEMENTED | _BY_MODEL else defaults[key]]
        )
        if value not in allowed:
            remedy = remedy or f"Use {key}={' or '.join(map(repr, allowed))}."
            raise InputError(f"LoRA with {key}={value!r} is not supported. {remedy}")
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
