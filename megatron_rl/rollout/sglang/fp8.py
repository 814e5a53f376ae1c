"""Servers that hold block-FP8 weights: the flags that launch them, and what an update must quantize for them."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import read_json
from megatron_rl.bridges.places import checkpoint_places, meta_model
from megatron_rl.bridges.registry import FAMILIES, SHIPPED, read_config
from megatron_rl.bridges.served_fp8 import Module, Shapes, Split, fp8_modules, splits_shared_experts
from megatron_rl.bridges.served_names import TOWERS
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.served_config import OVERRIDES, Options, merged, overrides_of, served_options
from megatron_rl.weights.fp8 import FP8Weights

_LOG = logging.getLogger(__name__)
_BLOCK = (128, 128)
_KEY = "quantization_config"


def block_fp8(options: Options) -> Options | None:
    """Return the `quantization_config` of this config.json, if it is one whose servers take updates."""
    stated = options.get(_KEY) or (options.get("text_config") or {}).get(_KEY) or {}
    is_blockwise = stated.get("quant_method") == "fp8" and len(stated.get("weight_block_size") or ()) == 2
    return stated if is_blockwise and stated.get("activation_scheme", "dynamic") == "dynamic" else None


def update_shapes(config: Any, model_type: str) -> dict[str, tuple[int, ...]]:
    """Return those of the tensors that an update must bring, by name. A family's towers are not among them."""
    if model_type not in FAMILIES:
        return {name: place.shape for name, place in checkpoint_places(meta_model(config)).items()}
    form = FAMILIES[model_type].form
    places = checkpoint_places(meta_model(config), form.is_outside)
    return {form.respell(name): place.shape for name, place in places.items()}


def fp8_weights(stated: Options, shapes: Shapes, model_type: str, facts: Mapping[str, Any], who: str) -> FP8Weights:
    """Return the stage for a running server. It has started, so its ranks' shards do fill their blocks."""
    modules = _fitting(stated, shapes, model_type, Split(), who)
    if splits_shared_experts(modules, shapes) and not facts.get("disable_shared_experts_fusion"):
        raise InputError(
            f"{who} has only one of the routed and the shared experts in FP8, but may store both in one tensor. "
            "Start it with --disable-shared-experts-fusion."
        )
    if model_type in ("llama", "mistral") and not facts.get("megatron_rl_plugin"):
        raise InputError(
            f"{who} would drop the FP8 scales, as SGLang's loader for a {model_type} does. "
            "Start it with megatron_rl/compat/sglang/serve.py, or have the engine launch it."
        )
    block = _block(stated)
    if block != _BLOCK and facts.get("device") != "cpu":  # MLA's CUDA graphs, for one, would keep their old scales
        raise InputError(f"{who} has FP8 blocks of {list(block)}. On a GPU, only {list(_BLOCK)} takes updates.")
    names = frozenset(name for module in modules for name in module.matrices)
    return FP8Weights(names=names, block=block, powers_of_two=stated.get("scale_fmt") == "ue8m0")


def check_fp8_flags(flags: Mapping[str, Any], folder: Path) -> None:
    """Refuse what a server with the flags from `with_fp8_flags` would refuse as it starts, or at its first update."""
    config, model_type, shapes = _read(folder)
    stated = block_fp8(served_options(folder, flags))
    assert stated is not None
    split = _split(flags, config)
    may_fuse = (flags.get("ep_size") or 1) == 1 and not flags.get("disable_shared_experts_fusion")
    # SGLang then puts the shared experts among the routed ones, or with an all-to-all gives each rank all of them.
    if may_fuse or flags.get("moe_a2a_backend") not in (None, "none"):
        split = split._replace(shared_experts=1)
    _fitting(stated, shapes, model_type, split, "SGLang")


def with_fp8_flags(flags: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the flags under which SGLang holds the model in block FP8. The user's win.

    A checkpoint in that form keeps its own `quantization_config`. SGLang cannot read any other into FP8 blocks, so such
    a server starts without weights. `flags` include the server's parallel sizes.
    """
    if flags.get("true_on_policy"):
        raise InputError("True On-Policy mode needs the trainer's own weights, so its servers cannot be in FP8.")
    flags = dict(flags)
    stored = read_json(folder / "config.json")
    if not block_fp8(stored) and flags.setdefault("load_format", "dummy") != "dummy":
        raise InputError(
            f"With quantization=fp8, SGLang cannot read {folder}, which is not in block FP8, and gets its weights "
            f"from the trainer. Remove the flag load_format={flags['load_format']}."
        )
    config, model_type, shapes = _read(folder)
    if not (stated := block_fp8(served_options(folder, flags))):
        if _KEY in overrides_of(flags):
            raise InputError(f"quantization=fp8 contradicts the {_KEY} in {OVERRIDES}. Remove one of the two.")
        stated = _own_config(shapes, model_type, _split(flags, config))
        inner = {"text_config": {_KEY: stated}} if stored.get("text_config") else {}
        flags[OVERRIDES] = merged({_KEY: stated, **inner}, overrides_of(flags))
    modules, split = _modules(stated, shapes, model_type, "SGLang"), _split(flags, config)
    if splits_shared_experts(modules, shapes):
        flags.setdefault("disable_shared_experts_fusion", True)
    experts = [module for module in modules if module.role == "experts"]
    if split.refines and any(module.misfit(_block(stated), split._replace(refines=False)) for module in experts):
        flags["moe_runner_backend"] = "triton"  # on Blackwell, `auto` is a kernel that needs whole blocks
    return flags


def fp8_matrices(flags: Mapping[str, Any], folder: Path) -> frozenset[str]:
    """Return the names of those that a server would hold in FP8, if it were launched with `with_fp8_flags`."""
    _, model_type, shapes = _read(folder)
    stated = block_fp8(served_options(folder, with_fp8_flags(flags, folder)))
    assert stated is not None
    return frozenset(name for module in _modules(stated, shapes, model_type, "SGLang") for name in module.matrices)


def _own_config(shapes: Shapes, model_type: str, split: Split) -> Options:
    """The routed experts are most of a MoE, so they must fit. Any other module that does not stays as it is."""
    stated: Options = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(_BLOCK)}
    others = [module for module in _modules(stated, shapes, model_type, "SGLang") if module.role != "experts"]
    misfits = {one.kind: why for one in others if not one.is_best_kept and (why := one.misfit(_BLOCK, split))}
    kept = {*misfits, *(module.kind for module in others if module.is_best_kept)}
    if any(module.role == "shared_experts" and module.kind in kept for module in others):
        kept |= {module.kind for module in others if module.role == "shared_experts"}
    stated["modules_to_not_convert"] = [*sorted(kept), *(TOWERS if FAMILIES[model_type].form.towers else ())]
    _fitting(stated, shapes, model_type, split, "SGLang")
    if misfits:
        _LOG.warning("With quantization=fp8, these stay unquantized. %s.", ". ".join(misfits.values()))
    return stated


def _fitting(stated: Options, shapes: Shapes, model_type: str, split: Split, who: str) -> list[Module]:
    if not (modules := _modules(stated, shapes, model_type, who)):
        raise InputError(f"{who} can hold none of this model's matrices in FP8 blocks. Serve it unquantized.")
    for module in modules:
        if fault := module.misfit(_block(stated), split):
            option = {"experts": "raise ep", "attention": "raise attention_dp"}.get(module.role)
            other_split = f"Lower tp{f' or {option}' if option else ''}"
            remedy = "Serve the model unquantized" if module.misfit(_block(stated), Split()) else other_split
            raise InputError(f"{who} cannot run this model in FP8, since {fault}. {remedy}.")
    return modules


def _modules(stated: Options, shapes: Shapes, model_type: str, who: str) -> list[Module]:
    kept = stated.get("ignored_layers", stated.get("modules_to_not_convert")) or ()
    try:
        if model_type not in {family.model_type for family in SHIPPED}:
            raise InputError("Which of its matrices SGLang would hold in FP8 is known only for the shipped families.")
        return fp8_modules(shapes, model_type, kept)
    except InputError as error:
        raise InputError(f"{who} cannot take FP8 updates of this {model_type}. {error} Serve it unquantized.") from None


def _block(stated: Options) -> tuple[int, int]:
    height, width = stated["weight_block_size"]
    return height, width


def _read(folder: Path) -> tuple[Any, str, Shapes]:
    return _read_once(folder, (folder / "config.json").read_bytes())


@functools.lru_cache(1)
def _read_once(folder: Path, content: bytes) -> tuple[Any, str, Shapes]:
    """The shapes of a large MoE take seconds, and one launch or plan asks for them several times."""
    config, model_type = read_config(folder), str(read_json(folder / "config.json").get("model_type"))
    return config.get_text_config(decoder=True), model_type, update_shapes(config, model_type)


def _split(flags: Mapping[str, Any], config: Any) -> Split:
    def size(name: str) -> int:
        return flags.get(name) or 1

    tp, exchanges = size("tp_size"), flags.get("moe_a2a_backend") not in (None, "none")
    head_size = vars(config).get("head_dim")  # if it differs by layer, transformers refuses the attribute
    return Split(
        attention=max(tp // size("attn_dp_size") // size("attn_cp_size"), 1),
        dense=flags.get("moe_dense_tp_size") or tp,
        shared_experts=flags.get("shared_experts_tp_size") or tp,
        experts=1 if exchanges else max(tp // size("ep_size") // size("moe_dp_size"), 1),
        head_size=head_size or config.hidden_size // config.num_attention_heads,
        refines=not exchanges and flags.get("moe_runner_backend") in (None, "auto", "triton"),
    )
