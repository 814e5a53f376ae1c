"""Give a checkpoint's tensors the names that `save_pretrained` writes, from any others that transformers loads.

Nothing is read: an expert of a stacked tensor becomes a box in it.
"""

import re
from collections.abc import Iterator

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.rule_table import RuleTable

DERIVED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\._extra_state$")
_MOE = re.compile(r"(?:mlp|block_sparse_moe|mixer)\.(gate\.weight|router\.weight|experts\..+)")


def spelled(given: str, whole: Stored, family: Family, rules: RuleTable) -> Iterator[tuple[str, Stored]]:
    """Yield a stored tensor or its parts. A buffer that old checkpoints kept, and the config determines, has none."""
    if DERIVED.search(given) and not family.form.is_outside(given):
        return
    layer, within = family.form.in_layer(name := family.form.respell(given)) or (0, "")
    if family.experts and (moe := _MOE.fullmatch(within)):
        yield from _moe_tensors(layer, moe[1], whole, rules)
    else:
        yield name, whole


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
