"""The one door to mbridge 0.15.1, which translates a transformers config into Megatron's.

mbridge's own model building, loading and export are not used. They need Transformer Engine, read whole tensors on one
rank, and fail when expert TP differs from TP. Nor are its tables of names, which cannot be read without Megatron.
"""

import copy
from typing import Any, ClassVar

import torch
from mbridge.core.bridge import _MODEL_REGISTRY

from megatron_rl.bridges.family import Family
from megatron_rl.errors import InputError


def megatron_config(family: Family, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    if (name := family.bridge or family.model_type) not in _MODEL_REGISTRY:
        raise InputError(
            f"mbridge has no bridge {name!r}. Set {type(family).__name__}.bridge to one of {list(_MODEL_REGISTRY)}."
        )
    hf, stock, ours = copy.copy(family.hf), _MODEL_REGISTRY[name], family.megatron_options() | options
    # mbridge looks where transformers 4 kept it. A model may have none, or one for each type of layer.
    vars(hf)["rope_theta"] = (family.options.get("rope_parameters") or {}).get("rope_theta")

    class Mended(stock):  # type: ignore[valid-type, misc]
        # A family that sets a field may call it otherwise in its config.
        _CONFIG_MAPPING: ClassVar = {key: name for key, name in stock._CONFIG_MAPPING.items() if key not in ours}

        def _adjust_mapping_for_shared_weights(self) -> None:
            """A tied Qwen bridge would rewrite its table of names for the whole process."""

        def _build_base_config(self, **given: Any) -> Any:
            given.pop("attention_backend", None)  # it sets variables for the process, which a teacher may not share
            given.pop("max_position_embeddings", None)  # Megatron has dropped this option of MLA
            return super()._build_base_config(**given | ours)

    return Mended(hf, dtype=dtype).config
