"""Rotary frequencies, taken from transformers so that every scaling rule means what it means there."""

import copy
from typing import Any

import torch
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec

# The other rules change with a sequence's length, so a sample's log-probs would depend on its micro-batch.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


def rope_parameters(family: Family) -> dict[str | None, dict[str, Any]]:
    """Return each RoPE of a model by its layers' `rope_key`. That is None if there is only one. There may be none."""
    given = family.options.get("rope_parameters") or {}
    return {None: given} if "rope_type" in given else {key: given[key] for key in _head_widths(family) if key}


def rope_frequencies(family: Family, key: str | None = None) -> tuple[Tensor, float]:
    """Return the inverse frequencies, one for each rotated pair, and the factor on cosine and sine."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, hf = rope_parameters(family)[key], copy.copy(family.hf)
    if key is not None:  # each type of layer may have a width of its own
        vars(hf)["head_dim"] = _head_widths(family)[key]
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf, layer_type=key)
    rotated = int((family.head_dim if key is None else hf.head_dim) * (rope.get("partial_rotary_factor") or 1))
    return 1.0 / rope["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated), 1.0


def _head_widths(family: Family) -> dict[str | None, int]:
    kinds = [spec.attention for spec in family.layer_specs]
    return {one.rope_key: one.shape(family.hf)[2] for one in kinds if isinstance(one, GroupedQuerySpec) and one.rotates}
