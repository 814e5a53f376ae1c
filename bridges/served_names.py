"""What SGLang reads into the names of a checkpoint's or an adapter's tensors. Importing this loads no Megatron."""

import re
from collections.abc import Collection, Iterable

TOWERS = ["visual.", "vision_tower.", "audio_tower.", "multi_modal_projector.", "mm_projector."]
TOWERS += ["embed_vision.", "embed_audio."]
# Parts of SGLang's own names for the tensors that no update holds: the towers, and buffers with constants.
NEVER_SENT = [*TOWERS, ".v_norm.weight", ".router.root_size", "_gemm1_clamp_limit"]
_IN_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..*")
# SGLang fuses these. If the first lacks the second, it fails, or drops the first and answers 200.
_NEEDS = {"q_proj": "v_proj", "k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_NEEDS |= {"kv_a_proj_with_mqa": "q_a_proj"}


def unloadable_target(targets: Collection[str], weights: Collection[str] | None) -> str | None:
    """Name a LoRA target that SGLang would drop, as in `k_proj without q_proj`. `weights` are all of the model's."""
    for name in targets:
        module = name.split(".")[-2]
        if module.startswith("in_proj"):  # SGLang cuts these into other parts than the checkpoint has
            return f"a recurrent layer's {module}"
        mate = name.replace(module, _NEEDS.get(module, module))
        is_ungated = module == "up_proj" and weights is not None and mate not in weights
        if mate not in targets and not is_ungated:
            return f"{module} without {_NEEDS[module]}"
    return None


def adapted_modules(factors: Iterable[str]) -> list[str]:
    return sorted({key.split(".lora_")[0].split(".")[-1] for key in factors})  # ...q_proj.lora_A.weight


def first_missing(wanted: Iterable[str], stored: Iterable[str], *, may_stack: bool) -> str | None:
    """Modules are compared, since a quantized checkpoint has other names for the tensors within them.

    Args:
        may_stack: Whether SGLang also takes a layer's experts in one tensor for each projection.
    """
    modules = {name.rpartition(".")[0] for name in stored}
    missing = (name for name in wanted if name.rpartition(".")[0] not in modules)
    return next((name for name in missing if not (may_stack and _IN_EXPERT.sub("", name) in modules)), None)
