"""A pack's samples as the rows of a batch, padded on the right, for layers that cannot keep packed samples apart."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_rl.device import Device
from megatron_rl.packing.pack import Pack
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import gather


class Rows(NamedTuple):
    """Attributes:
    batches: For each, its places in the pack, `[rows, longest]`, and those of its cells whose results are kept.
    order: Puts all the kept results in the pack's order.
    """

    batches: list[tuple[Tensor, Tensor]]
    order: Tensor

    @classmethod
    def of(cls, pack: Pack, budget: float, device: Device) -> "Rows":
        """A batch has at most `budget` cells. A token that samples share keeps its result from the first of them."""
        everything = torch.arange(len(pack.tokens))
        rows = pack.uncut(everything) or [everything]
        batches, kept, is_done = [], [], torch.zeros(len(everything), dtype=torch.bool)
        for members in _padded_runs([[at] for at in range(len(rows))], lambda at: len(rows[at]), budget):
            places, cells = pad_sequence([rows[at] for at in members], batch_first=True), []
            for number, at in enumerate(members):
                new = (~is_done[rows[at]]).nonzero().flatten()
                is_done[rows[at]] = True
                cells.append(number * places.shape[1] + new)
                kept.append(rows[at][new])
            batches.append((device.take(places), device.take(torch.cat(cells))))
        return cls(batches, device.take(torch.cat(kept).argsort()))

    @property
    def cells(self) -> int:
        return sum(places.numel() for places, _ in self.batches)

    def apply(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a result for each of the pack's tokens. `function` returns one for each of a batch's places."""
        return torch.cat([function(places).flatten(0, 1)[cells] for places, cells in self.batches])[self.order]


def cut_for_rows(batch: RankBatch, budget: int) -> RankBatch:
    """Make micro-batches whose padding counts toward the budget too. A collective: all ranks need equally many."""
    by_group = batch.loss is not None and batch.loss.whole_groups
    sets: dict[object, list[int]] = {}
    for number, members in enumerate(batch.micro_batches):
        for at in members:
            sets.setdefault((number, batch[at].group) if by_group else at, []).append(at)
    runs = _padded_runs(sets.values(), lambda at: len(batch[at].prompt) + len(batch[at].response), budget)
    filler: list[list[int]] = [[] for _ in range(max(gather(len(runs))) - len(runs))]
    return replace(batch, micro_batches=[*map(sorted, runs), *filler])


def _padded_runs(sets: Iterable[Sequence[int]], length: Callable[[int], int], budget: float) -> list[list[int]]:
    """Join sets of like length for as long as their rows, padded to the longest, fit in the budget."""
    runs: list[list[int]] = []
    width = 0
    for longest, members in sorted(((max(map(length, one)), one) for one in sets), key=lambda pair: -pair[0]):
        if not runs or (len(runs[-1]) + len(members)) * width > budget:
            runs.append([])
            width = longest
        runs[-1] += members
    return runs
