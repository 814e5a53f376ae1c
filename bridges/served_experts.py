"""Which of an update's tensors SGLang divides among its expert-parallel ranks. Importing this loads no Megatron."""

import re
from collections.abc import Iterable

# SGLang loads these one expert at a time into its `FusedMoE`, which drops those of other ranks. Its code for another
# model may ignore expert parallelism, and its loaders of stacked experts take only the whole stack.
_DIVIDED = {"mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "minimax_m2"}
_DIVIDED |= {"deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"}
_DIVIDED |= {"nemotron_h"}
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


def expert_of(name: str) -> int | None:
    """Return the routed expert that a tensor belongs to, as SGLang reads it from the name."""
    match = _EXPERT.search(name)
    return int(match[1]) if match else None


def divided_experts(model_type: str | None, names: Iterable[str]) -> int:
    """Return the number of a layer's routed experts, or 0 if each rank of a server needs every tensor."""
    return len(set(map(expert_of, names)) - {None}) if model_type in _DIVIDED else 0
