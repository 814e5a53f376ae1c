"""Give a checkpoint's tensors the names that `save_pretrained` writes, from any others that transformers loads.

Nothing is read: an expert of a stacked tensor becomes a box in it.
"""

import re
from collections.abc import Iterator, Mapping

from megatron_rl.bridges.architectures import reads_score_bias
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.names import HF_EMBEDDING, HF_OUTPUT_LAYER, VALUE_HEAD
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.rule_table import RuleTable
from megatron_rl.errors import InputError

DERIVED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\._extra_state$")
_BODY = re.compile(r"^(model\.){0,2}(?=(embed_tokens|layers|norm)\.)")
_HEAD = re.compile(r"^model\.(?=(lm_head|score)\.)")
_MOE = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(gate\.weight|router\.weight|experts\..+)")


def respell(stored: Mapping[str, Stored], family: Family, rules: RuleTable) -> dict[str, Stored]:
    """Buffers that old checkpoints kept, and that the config determines, are left out."""
    tensors: dict[str, Stored] = {}
    for given, whole in stored.items():
        if DERIVED.search(given):
            continue
        prefixed = _HEAD.sub("", _BODY.sub("model.", given))
        moe = _MOE.fullmatch(prefixed) if family.experts else None
        for name, tensor in _moe_tensors(int(moe[1]), moe[2], whole, rules) if moe else [(prefixed, whole)]:
            if name in tensors:
                raise InputError(f"The checkpoint holds {name} twice, in {tensors[name].name} and in {given}.")
            tensors[name] = tensor
    if family.hf.tie_word_embeddings and HF_EMBEDDING not in tensors and HF_OUTPUT_LAYER in tensors:
        tensors[HF_EMBEDDING] = tensors.pop(HF_OUTPUT_LAYER)
    if not reads_score_bias(family):
        tensors.pop(VALUE_HEAD[1], None)
    return tensors


def _moe_tensors(layer: int, rest: str, tensor: Stored, rules: RuleTable) -> Iterator[tuple[str, Stored]]:
    rule = rules.aliases.get(rest)
    if rule is None or (rule.per_expert and len(tensor.shape) != 3):
        down = rules.get("mlp.experts.linear_fc2.weight")
        yield f"model.layers.{layer}.{down.hf_names[0].partition('.')[0] if down else 'mlp'}.{rest}", tensor
    elif not rule.per_expert or rule.is_stacked:
        yield rule.tensors(layer)[0], tensor
    else:
        height = -(-tensor.shape[1] // len(rule.hf_names))  # the gate lies above the up projection
        for expert in range(tensor.shape[0]):
            for at, name in enumerate(rule.tensors(layer, expert)):
                yield name, tensor.row(expert).narrow(0, at * height, height)
