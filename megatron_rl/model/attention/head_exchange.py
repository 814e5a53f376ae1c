"""Context parallelism for a recurrent layer, which needs every token of a sequence but treats its heads apart."""

import math
from typing import Any

from megatron.core.tensor_parallel.mappings import all_to_all
from torch import Tensor


class HeadExchange:
    """Trades a CP rank's tokens of all heads for all tokens of some heads, and back, in one all-to-all each.

    The heads are cut into as many parts as divide both their number and CP. If that is fewer than the ranks, several
    ranks compute the same part, and each answers a different set of ranks.
    """

    def __init__(self, cp_group: Any, heads: int) -> None:
        self._group, self._parts = cp_group, math.gcd(cp_group.size(), heads)
        self._repeats = cp_group.size() // self._parts
        self._part, self._turn = divmod(cp_group.rank(), self._repeats)

    def to_heads(self, rows: Tensor) -> Tensor:
        """From `[own tokens, heads, ...]`, return `[all tokens in rank order, own heads, ...]`."""
        if self._group.size() == 1:
            return rows
        parts = rows.unflatten(1, (self._parts, -1)).transpose(0, 1)[:, None]
        return all_to_all(self._group, parts.expand(-1, self._repeats, *parts.shape[2:]).flatten(0, 2))

    def own(self, weight: Tensor) -> Tensor:
        """Return the rows of a weight that belong to the own heads. The gradients' sum over CP joins them again."""
        return weight.chunk(self._parts)[self._part]

    def to_tokens(self, rows: Tensor) -> Tensor:
        """From `[all tokens in rank order, own heads, ...]`, return `[own tokens, heads, ...]`."""
        if (ranks := self._group.size()) == 1:
            return rows
        sizes = [len(rows) // ranks * (rank % self._repeats == self._turn) for rank in range(ranks)]
        answers = rows.unflatten(0, (self._parts, self._repeats, -1))[:, self._turn].flatten(0, 1)
        parts = all_to_all(self._group, answers, sizes, sizes)
        return parts.unflatten(0, (self._parts, -1)).transpose(0, 1).flatten(1, 2)
