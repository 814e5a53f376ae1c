"""The settings of config.json under which the same weights compute something else. A resumed run must keep them."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.rope import rope_parameters
from megatron_rl.bridges.specs.base import AttentionSpec
from megatron_rl.bridges.specs.mlp import MLPSpec
from megatron_rl.errors import InputError

_OPTIONS = (
    *("rms_norm_eps", "hidden_act", "num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
    *("rope_interleave", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "index_topk"),
    *("num_experts_per_tok", "norm_topk_prob", "n_group", "topk_group", "routed_scaling_factor"),
    *("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"),
)
_HARMLESS = re.compile(
    r"^(_|output_|return_dict|use_cache|architectures|transformers_|(bos|eos)_token)|dtype|drop|label"
)


def model_settings(family: Family) -> dict[str, Any]:
    """What the family derives is there too, since a user's family may read options that are not listed here."""
    if isinstance(family, AutoFamily):  # any option may matter, but for those that are known not to
        own = {name: value for name, value in family.options.items() if not _HARMLESS.search(name)}
        return json.loads(json.dumps(own, default=lambda value: None))
    multipliers, plain = family.multipliers._asdict(), MLPSpec()._asdict()
    del multipliers["rounds_embedding"]  # it follows from the family alone
    mlp = {f"mlp_{name}": value for name, value in family.mlp_spec._asdict().items() if value != plain[name]}
    cap = {} if family.logit_cap is None else {"logit_cap": family.logit_cap}
    derived = {**multipliers, **family.megatron_options(), **mlp, **cap}
    settings = {
        **_of_ropes(family),
        "head_dim": family.head_dim,
        **{name: family.options[name] for name in _OPTIONS if name in family.options},
        **{f"family.{name}": value for name, value in derived.items()},
        **_of_attention(family),
    }
    return json.loads(json.dumps(settings, default=lambda value: None))  # a function has no lasting name


def _of_ropes(family: Family) -> dict[str, Any]:
    settings = {}
    for key, given in rope_parameters(family).items():
        rope = {name: value for name, value in given.items() if value is not None and name != "type"}
        rope.setdefault("partial_rotary_factor", 1.0)
        if rope["rope_type"] == "yarn":
            rope.setdefault("factor", family.hf.max_position_embeddings / rope["original_max_position_embeddings"])
        settings["rope_parameters" if key is None else f"rope_parameters.{key}"] = rope
    return settings


def _of_attention(family: Family) -> dict[str, Any]:
    """Leave out defaults, and the fields that every kind has, which limit the layouts and change no result."""
    common = {field.name for field in dataclasses.fields(AttentionSpec)}
    return {
        f"layers[{index}].{field.name}": value
        for index, spec in enumerate(family.layer_specs)
        for field in dataclasses.fields(spec.attention)
        if field.name not in common and (value := getattr(spec.attention, field.name)) != field.default
    }


def check_settings(saved: dict[str, Any], ours: dict[str, Any], path: Path) -> None:
    """A setting that only one side knows comes from another release, of this library or of transformers.

    A window or a cap is the exception: every release that has one records it, so where it is missing there is none.
    """
    off = dict.fromkeys(name for name in (*saved, *ours) if name.endswith(("].window", ".logit_cap")))
    saved, ours = off | saved, off | ours
    for name, value in saved.items():
        if ours.get(name, value) != value:
            raise InputError(
                f"{path} was trained with {name}={value!r}, but this worker's config.json gives {ours[name]!r}. "
                "Restore that config.json. To train on under other settings, start a new run from save_hf's model."
            )
