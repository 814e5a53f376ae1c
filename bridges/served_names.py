"""What SGLang reads into the names of a checkpoint's or an adapter's tensors. Importing this loads no Megatron."""

from collections.abc import Collection, Iterable

# SGLang fuses these. If the first lacks the second, it fails, or drops the first and answers 200.
_NEEDS = {"q_proj": "v_proj", "k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def lone_target(targets: Collection[str]) -> str | None:
    """Name a LoRA target that lacks one which SGLang fuses it with, as in `k_proj without q_proj`."""
    for name in targets:
        if (module := name.split(".")[-2]) in _NEEDS and name.replace(module, _NEEDS[module]) not in targets:
            return f"{module} without {_NEEDS[module]}"
    return None


def adapted_modules(factors: Iterable[str]) -> list[str]:
    return sorted({key.split(".lora_")[0].split(".")[-1] for key in factors})  # ...q_proj.lora_A.weight


def first_missing(wanted: Iterable[str], stored: Iterable[str]) -> str | None:
    """Modules are compared, since a quantized checkpoint has other names for the tensors within them."""
    modules = {name.rpartition(".")[0] for name in stored}
    return next((name for name in wanted if name.rpartition(".")[0] not in modules), None)
