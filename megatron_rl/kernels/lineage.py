"""A recurrence over the prefix tree: each segment starts from its parent's last state.

The states are ordinary tensors of the graph, so a parent gets the sum of its branches' gradients. The index is built on
the host, and nothing here makes the host wait for the device.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megatron_rl.device import Device
from megatron_rl.kernels.copies import index_copies, make_copies, reorder
from megatron_rl.kernels.layer_passes import Copies, LayerPasses
from megatron_rl.packing.pack import Pack

CHUNK = 64  # tokens that a recurrent kernel takes in one step


class Level(NamedTuple):
    """Segments that lie side by side and run in one call of a kernel. None is empty, and none continues another.

    Attributes:
        edges: Where the segments start, and then their total length.
        host_edges: The same on the host.
        chunks: `[chunks, 2]`. For each run of up to `CHUNK` tokens, its segment and its number within that segment.
        parents: Each segment's first state, as a row of a table that has a zero state and then the last states of the
            earlier levels. None in the first level, which starts from zeros.
        continued: Whether a later level needs the last states.
    """

    edges: Tensor
    host_edges: Tensor
    chunks: Tensor
    parents: Copies | None
    continued: bool


class Windows(NamedTuple):
    """The rows that a convolution reads: each segment, led by the last few tokens of its ancestors.

    Attributes:
        rows: Where they are among the tokens in rank order.
        reach: For each of them, how many of the rows just before it belong to its window.
        own: Which of them are the segments' own tokens, or None if all are.
    """

    rows: Copies
    reach: Tensor
    own: Tensor | None


class Lineage:
    """One micro-batch's index, which all its recurrent layers share.

    A layer gets the whole pack in *rank order*: the tokens of CP rank 0, then those of rank 1, and so on. The kernels
    take them in *level order*. A segment runs as late as its descendants allow, so the leaves, which hold most of the
    tokens, all run in the last call.
    """

    def __init__(self, pack: Pack, device: Device) -> None:
        self._pack, self._device = pack, device
        self._spans = [range(start, stop) for start, stop in pairwise(pack.edges.tolist())]
        self._windows: dict[int, Windows] = {}
        heights = [0] * len(pack.parents)
        for segment, parent in reversed(list(enumerate(pack.parents))):
            if parent >= 0:
                heights[parent] = max(heights[parent], heights[segment] + 1)
        by_height: list[list[int]] = [[] for _ in range(max(heights) + 1)]
        for segment, height in enumerate(heights):
            by_height[height].append(segment)

        self.levels: list[Level] = []
        table = {-1: 0}  # each segment's row in the table of states
        for height, members in reversed(list(enumerate(by_height))):
            rows = torch.tensor([table[pack.parents[segment]] for segment in members])
            parents = self._copies(rows, len(table)) if self.levels else None
            self.levels.append(self._level([len(self._spans[segment]) for segment in members], parents, height > 0))
            table |= {segment: row for row, segment in enumerate(members, len(table))}
        self._segments = list(table)[1:]
        order = pack.key_order[torch.cat([self._places(segment) for segment in self._segments])]
        self._level_order, self._rank_order = device.take(order), device.take(order.argsort())

    def in_level_order(self, rows: Tensor) -> Tensor:
        return reorder(rows, self._level_order)

    def in_rank_order(self, rows: Tensor) -> Tensor:
        return reorder(rows, self._rank_order)

    def windows(self, taps: int) -> Windows:
        if taps not in self._windows:
            self._windows[taps] = self._index_windows(taps - 1)
        return self._windows[taps]

    def _index_windows(self, before: int) -> Windows:
        leads: list[list[int]] = []
        for parent in self._pack.parents:  # a parent may be shorter than the window, and has its own lead before it
            earlier = [*leads[parent], *self._spans[parent][-before:]] if parent >= 0 and before else []
            leads.append(earlier[-before:])
        places, reach, is_own = [], [], []
        for segment in self._segments:
            places += [torch.tensor(leads[segment], dtype=torch.long), self._places(segment)]
            steps = torch.arange(len(leads[segment]) + len(self._spans[segment]))
            reach.append(steps.clamp(max=before))
            is_own.append(steps >= len(leads[segment]))
        order, take = self._pack.key_order, self._device.take
        own = take(torch.cat(is_own).nonzero().flatten()) if any(leads) else None
        return Windows(self._copies(order[torch.cat(places)], len(order)), take(torch.cat(reach).int()), own)

    def _places(self, segment: int) -> Tensor:
        return torch.arange(self._spans[segment].start, self._spans[segment].stop)

    def _copies(self, sources: Tensor, rows: int) -> Copies:
        return Copies(*map(self._device.take, index_copies(sources, rows)))

    def _level(self, lengths: list[int], parents: Copies | None, continued: bool) -> Level:
        edges, take = torch.tensor([0, *accumulate(lengths)]), self._device.take
        chunks = [(segment, chunk) for segment, length in enumerate(lengths) for chunk in range(-(-length // CHUNK))]
        return Level(take(edges), edges, take(torch.tensor(chunks)), parents, continued)


def tree_scan(
    kernel: Callable[..., tuple[Tensor, Tensor | None]],
    operands: Sequence[Tensor],
    lineage: Lineage,
    passes: LayerPasses,
) -> Tensor:
    """Run a recurrence over operands in level order, and return its outputs in rank order.

    Args:
        kernel: Takes one level's rows of each operand, its segments' first states (or None for zeros), and the `Level`.
            It returns the outputs and the last states, which may be None unless the level is continued.
    """
    outputs: list[Tensor] = []
    table: list[Tensor] = []
    sizes = [int(level.host_edges[-1]) for level in lineage.levels]
    for level, *parts in zip(lineage.levels, *(operand.split(sizes) for operand in operands), strict=True):
        with _first_states(table, level.parents, passes) as first:
            output, last = kernel(*parts, first, level)
        outputs.append(output)
        if level.continued:
            assert last is not None
            table += [last] if table else [torch.zeros_like(last[:1]), last]
    return lineage.in_rank_order(torch.cat(outputs) if len(outputs) > 1 else outputs[0])


@contextmanager
def _first_states(table: list[Tensor], parents: Copies | None, passes: LayerPasses) -> Iterator[Tensor | None]:
    """Yield each segment's copy of its parent's state. Where the block saves them, the backward pass copies them again.

    A state is as large as the activations of some thirty tokens, and a prompt may have many shorter responses.
    """
    if parents is None:
        yield None
        return

    def copied(states: list[Tensor]) -> Tensor:
        return make_copies(torch.cat(states).flatten(1), parents, passes).unflatten(1, states[0].shape[1:])

    first, kept = copied(table), [states.detach() for states in table]
    mark = id(first)  # the graph holds the hooks, and so all that they refer to
    with saved_tensors_hooks(
        lambda tensor: None if id(tensor) == mark else tensor.detach(),
        lambda saved: copied(kept) if saved is None else saved,
    ):
        yield first
