"""Give a checkpoint's tensors the names that `save_pretrained` writes, from any others that transformers loads.

Nothing is read: an expert of a stacked tensor becomes a box in it.
"""

import re
from collections.abc import Iterator, Mapping

from megatron_rl.bridges.architectures import reads_score_bias
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.names import VALUE_HEAD
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.rule_table import RuleTable
from megatron_rl.errors import InputError

DERIVED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\._extra_state$")
_MOE = re.compile(r"(?:mlp|block_sparse_moe|mixer)\.(gate\.weight|router\.weight|experts\..+)")


def respell(stored: Mapping[str, Stored], family: Family, rules: RuleTable) -> dict[str, Stored]:
    """Buffers that old checkpoints kept, and that the config determines, are left out."""
    tensors, form = dict[str, Stored](), family.form
    for given, whole in stored.items():
        if DERIVED.search(given) and not form.is_outside(given):
            continue
        layer, within = form.in_layer(prefixed := form.respell(given)) or (0, "")
        moe = _MOE.fullmatch(within) if family.experts else None
        for name, tensor in _moe_tensors(layer, moe[1], whole, rules) if moe else [(prefixed, whole)]:
            if name in tensors:
                raise InputError(f"The checkpoint holds {name} twice, in {tensors[name].name} and in {given}.")
            tensors[name] = tensor
    if family.hf.tie_word_embeddings and form.embedding_weight not in tensors and form.output_layer in tensors:
        tensors[form.embedding_weight] = tensors.pop(form.output_layer)
    if not reads_score_bias(family):
        tensors.pop(VALUE_HEAD[1], None)
    return tensors


def _moe_tensors(layer: int, rest: str, tensor: Stored, rules: RuleTable) -> Iterator[tuple[str, Stored]]:
    rule = rules.aliases.get(rest)
    if rule is None or (rule.per_expert and len(tensor.shape) != 3):
        down = rules.get("mlp.experts.linear_fc2.weight")
        block = down.hf_names[0].partition(".")[0] if down else "mlp"
        yield f"{rules.form.body}layers.{layer}.{block}.{rest}", tensor
    elif not rule.per_expert or rule.is_stacked:
        yield rule.tensors(layer)[0], tensor
    else:
        height = -(-tensor.shape[1] // len(rule.hf_names))  # the gate lies above the up projection
        for expert in range(tensor.shape[0]):
            for at, name in enumerate(rule.tensors(layer, expert)):
                yield name, tensor.row(expert).narrow(0, at * height, height)
