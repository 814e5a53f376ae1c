"""The one door to mbridge 0.15.1, which translates configs and has the tables of parameter names.

mbridge's own model building, loading and export are not used. They need Transformer Engine, read whole tensors on one
rank, and fail when expert TP differs from TP.
"""

import copy
import re
from typing import Any

import torch
from mbridge.core.bridge import _MODEL_REGISTRY, Bridge

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.names import HF_OUTPUT_LAYER, OUTPUT_LAYER, VALUE_HEAD
from megatron_rl.errors import InputError

_LAYER = "model.layers.{layer_number}."
# Without Transformer Engine these norms are modules of their own, which mbridge does not know.
_NORMS = {"input_layernorm": ["input_layernorm.weight"], "pre_mlp_layernorm": ["post_attention_layernorm.weight"]}


class MBridgeMapping:
    def __init__(self, family: Family) -> None:
        self._family = family
        if (name := family.bridge or family.model_type) not in _MODEL_REGISTRY:
            raise InputError(
                f"mbridge has no bridge {name!r}. Set {type(family).__name__}.bridge to one of {list(_MODEL_REGISTRY)}."
            )
        self._stock = stock = _MODEL_REGISTRY[name]
        # The output layer is spelled out, because a tied Qwen bridge rewrites its entry for the whole process.
        self._outside = {**stock._DIRECT_MAPPING, OUTPUT_LAYER: HF_OUTPUT_LAYER, **{name: name for name in VALUE_HEAD}}
        ours = (_NORMS | family.weight_names).items()
        self._inside = [(keyword, [_LAYER + name for name in names]) for keyword, names in ours]
        for table in (stock._ATTENTION_MAPPING, stock._MLP_MAPPING, Bridge._MLP_MAPPING):  # a MoE may have dense layers
            self._inside += table.items()

    def megatron_config(self, dtype: torch.dtype, options: dict[str, Any]) -> Any:
        family, hf = self._family, copy.copy(self._family.hf)
        vars(hf)["rope_theta"] = hf.rope_parameters["rope_theta"]  # mbridge looks where transformers 4 kept it

        class Mended(self._stock):  # type: ignore[name-defined]
            def _adjust_mapping_for_shared_weights(self) -> None:
                """A tied output layer already has the embedding's name."""

            def _build_base_config(self, **given: Any) -> Any:
                given.pop("attention_backend", None)  # it sets variables for the process, which a teacher may not share
                given.pop("max_position_embeddings", None)  # Megatron has dropped this option of MLA
                return super()._build_base_config(**{**given, **family.megatron_options(), **options})

        return Mended(hf, dtype=dtype).config

    def hf_names(self, name: str, expert: int | None = None) -> list[str]:
        """Return the checkpoint's tensors that make up a Megatron parameter, or one expert of it."""
        if name in self._outside:
            return [self._outside[name]]
        if layer := re.match(r"decoder\.layers\.(\d+)\.", name):
            for keyword, names in self._inside:
                if keyword in name:
                    return [hf_name.format(layer_number=layer[1], expert_id=expert) for hf_name in names]
        raise InputError(
            f"No checkpoint name is known for {name}. Add it to {type(self._family).__name__}.weight_names."
        )
