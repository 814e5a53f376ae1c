"""Give a checkpoint's tensors the names that `save_pretrained` writes, from any others that transformers loads.

Nothing is read: an expert of a stacked tensor becomes a box in it.
"""

import re
from collections.abc import Iterator, Mapping

from megatron_rl.bridges.architectures import reads_score_bias
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.mbridge_mapping import MBridgeMapping
from megatron_rl.bridges.names import HF_EMBEDDING, HF_OUTPUT_LAYER, VALUE_HEAD
from megatron_rl.bridges.reader import Stored
from megatron_rl.errors import InputError

_DERIVED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\._extra_state$")
_BODY = re.compile(r"^(model\.){0,2}(?=(embed_tokens|layers|norm)\.)")
_HEAD = re.compile(r"^model\.(?=(lm_head|score)\.)")
_MOE = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(gate\.weight|router\.weight|experts\..+)")
_STACKS = {"experts.gate_up_proj": "linear_fc1", "experts.down_proj": "linear_fc2"}


def respell(stored: Mapping[str, Stored], family: Family, mapping: MBridgeMapping) -> dict[str, Stored]:
    """Buffers that old checkpoints kept, and that the config determines, are left out."""
    tensors: dict[str, Stored] = {}
    for given, whole in stored.items():
        if _DERIVED.search(given):
            continue
        prefixed = _HEAD.sub("", _BODY.sub("model.", given))
        moe = _MOE.fullmatch(prefixed) if family.experts else None
        for name, tensor in _moe_tensors(moe[1], moe[2], whole, mapping) if moe else [(prefixed, whole)]:
            if name in tensors:
                raise InputError(f"The checkpoint holds {name} twice, in {tensors[name].name} and in {given}.")
            tensors[name] = tensor
    if family.hf.tie_word_embeddings and HF_EMBEDDING not in tensors and HF_OUTPUT_LAYER in tensors:
        tensors[HF_EMBEDDING] = tensors.pop(HF_OUTPUT_LAYER)
    if not reads_score_bias(family):
        tensors.pop(VALUE_HEAD[1], None)
    return tensors


def _moe_tensors(layer: str, rest: str, tensor: Stored, mapping: MBridgeMapping) -> Iterator[tuple[str, Stored]]:
    def names(module: str, expert: int | None = None) -> list[str]:
        return mapping.hf_names(f"decoder.layers.{layer}.mlp.{module}.weight", expert)

    if not rest.startswith("experts."):
        yield names("router")[0], tensor
    elif rest not in _STACKS or len(tensor.shape) != 3:
        block = names("experts.linear_fc2", 0)[0].split(".")[3]
        yield f"model.layers.{layer}.{block}.{rest}", tensor
    elif (first := names(module := f"experts.{_STACKS[rest]}", 0)) == names(module, 1):  # the family stacks them too
        yield first[0], tensor
    else:
        height = -(-tensor.shape[1] // len(first))  # the gate lies above the up projection
        for expert in range(tensor.shape[0]):
            for at, name in enumerate(names(module, expert)):
                yield name, tensor.row(expert).narrow(0, at * height, height)
