"""A whole model's attention costs, added up over its layers."""

from collections import Counter

from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.family import Family


def attention_widths(family: Family) -> dict[int | None, float]:
    """Return the multiplications for one query and one key in all the layers, by the most keys that a query sees."""
    widths: Counter[int | None] = Counter()
    scans = 0
    for spec in () if isinstance(family, AutoFamily) else family.layer_specs:
        costs = spec.attention.costs(family.hf)
        scans += costs.scan
        if costs.most_keys:
            widths[costs.most_keys] += costs.pair
    # A user's family may state its own `attention_width`. A scan has no backward pass, which is two thirds of the rest.
    unbounded = max(0, family.attention_width * family.hf.num_hidden_layers - widths.total())
    return {**widths, None: unbounded + scans / 3}


def cache_entries(family: Family, tokens: int) -> int:
    """Return what a sequence of this length takes in transformers' cache."""
    if isinstance(family, AutoFamily):
        heads = family.options.get("num_attention_heads") or 1  # a model may have neither number
        width = family.attention_width * (family.options.get("num_key_value_heads") or heads) // heads
        return width * family.hf.num_hidden_layers * tokens
    costs = [spec.attention.costs(family.hf) for spec in family.layer_specs]
    # A window drops old keys. A scan may choose any key again.
    return sum(one.state + one.cached * (tokens if one.scan else min(tokens, one.most_keys or tokens)) for one in costs)
