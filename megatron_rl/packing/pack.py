"""The index of one micro-batch: its tokens, their positions, what each attends to, and which predict a trained token.

A pack is a prefix tree of segments, each of which attends to itself and to its ancestors. It is laid out depth first,
so a segment's descendants follow it in one run. Everything that is cut for context parallelism is cut here.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.packing.tree import Reading, Tree
from megatron_rl.sample import Sample


class Span(NamedTuple):
    """Consecutive tokens of one segment on one CP rank. The last query is at the last of `keys`.

    `queries` counts in the rank's own tokens. `keys` (the segment up to here) and `prefixes` (the earlier segments
    that it continues, in order) count in the whole pack.
    """

    queries: slice
    keys: slice
    prefixes: tuple[slice, ...]


@dataclass(frozen=True)
class Pack:
    """One CP rank's view of a micro-batch.

    Attributes:
        tokens: This rank's input ids. Every CP rank has equally many.
        positions: Each token's place in its own sequence.
        places: Where this rank's tokens are in the whole pack.
        real: Which of them are not padding.
        edges: Where the segments start in the whole pack, and then its length.
        parents: For each segment, the earlier one that it continues, or -1.
        histories: Where the tokens that are read of each sample are in the whole pack, in order.
        key_order: Puts the ranks' concatenated tokens back in pack order.
        sources: For each trained token that this rank predicts, the place in `tokens` that predicts it. A shared
            place may predict for several samples.
        targets: Those trained tokens' ids.
        slots: Their places among the trained tokens of the whole pack, which are in sample order.
        lengths: Trained tokens per sample.
        computed_tokens: Input tokens in the whole pack, without padding.
    """

    tokens: Tensor
    positions: Tensor
    spans: list[Span]
    places: Tensor
    real: Tensor
    edges: Tensor
    parents: list[int]
    histories: list[tuple[slice, ...]]
    key_order: Tensor
    sources: Tensor
    targets: Tensor
    slots: Tensor
    lengths: list[int]
    computed_tokens: int

    def cut(self, per_sample: Sequence[Tensor], filler: Tensor) -> Tensor:
        """From an entry for each sample's every token, return this rank's. `filler` has one for each of the pack's."""
        dtype = functools.reduce(torch.promote_types, [values.dtype for values in per_sample], filler.dtype)
        whole = filler.to(dtype, copy=True, memory_format=torch.contiguous_format)
        for values, history in zip(per_sample, self.histories, strict=True):
            done = 0
            for part in history:
                whole[part] = values[done : (done := done + part.stop - part.start)]
        return whole[self.places]

    def uncut(self, whole: Tensor) -> list[Tensor]:
        """From an entry for each token of the whole pack, return each sample's."""
        return [torch.cat([whole[part] for part in history]) for history in self.histories]


class _Segment(NamedTuple):
    start: int
    stop: int
    prefixes: tuple[slice, ...]


def build_pack(
    samples: Sequence[Sample],
    *,
    share: bool,
    cp: int = 1,
    cp_rank: int = 0,
    multiple: int = 1,
    read_all: bool = False,
    ring: bool = False,
) -> Pack:
    """Index samples that each have a token to predict, padding each rank's length to a multiple of `multiple`.

    With `ring`, nothing is shared, and each sequence is padded so that it is cut into `2 * cp` equal pieces.
    """
    align = 2 * cp if ring else 1
    readings = [Reading.of(sample, read_all) for sample in samples]
    tokens, segments, histories = _lay_out(readings, share and not ring, align)
    end, unit = len(tokens), math.lcm(align, cp * multiple)
    # Padding is a sequence of its own that predicts nothing. With no samples it is the whole of a filler pack.
    if padding := -end % unit if samples else unit:
        segments.append(_Segment(end, end + padding, ()))
    real, predictors = torch.zeros(end + padding, dtype=torch.bool), []
    for sample, history in zip(samples, histories, strict=True):
        places = torch.cat([torch.arange(part.start, part.stop) for part in history])
        real[places] = True
        predictors.append(places[len(sample.prompt) - 1 + sample.trained.nonzero().flatten()])

    pieces = _cut(segments, cp)
    held = [torch.cat([torch.arange(start, stop) for _, start, stop in mine]) for mine in pieces]
    key_order = torch.cat(held).argsort()
    spans, positions, offset = [], [], 0
    for segment, start, stop in pieces[cp_rank]:
        spans.append(Span(slice(offset, offset + stop - start), slice(segment.start, stop), segment.prefixes))
        before = sum(prefix.stop - prefix.start for prefix in segment.prefixes)
        positions.append(torch.arange(start, stop) - segment.start + before)
        offset += stop - start

    numbers = {segment.start: number for number, segment in enumerate(segments)}
    nothing = torch.zeros(0, dtype=torch.long)
    sources = key_order[torch.cat([nothing, *predictors])]
    targets = torch.cat([nothing, *(sample.response[sample.trained] for sample in samples)])
    slots = (sources // offset == cp_rank).nonzero().flatten()
    return Pack(
        tokens=torch.from_numpy(np.pad(tokens, (0, padding)))[held[cp_rank]],
        positions=torch.cat(positions),
        spans=spans,
        places=held[cp_rank],
        real=real[held[cp_rank]],
        edges=torch.tensor([*(segment.start for segment in segments), len(real)], dtype=torch.int32),
        parents=[numbers[segment.prefixes[-1].start] if segment.prefixes else -1 for segment in segments],
        histories=histories,
        key_order=key_order,
        sources=sources[slots] % offset,
        targets=targets[slots],
        slots=slots,
        lengths=[len(places) for places in predictors],
        computed_tokens=int(real.sum()),
    )


def _lay_out(
    readings: Sequence[Reading], share: bool, align: int
) -> tuple[np.ndarray, list[_Segment], list[tuple[slice, ...]]]:
    """Return the pack's tokens, its segments, and each sample's history. Each sample adds what it does not share."""
    tree = Tree(readings, share)
    runs, end = [np.zeros(0, dtype=np.int64)], 0
    histories: dict[int, tuple[slice, ...]] = {}
    history: list[slice] = []
    follows: dict[int, int] = {}  # for each run that does not continue the one before it, where its parent stops
    for index, shared in zip(tree.order, tree.shared(range(len(readings))), strict=True):
        reading, history = readings[index], _first_tokens(history, shared)
        if history and history[-1].stop == end:
            start = history.pop().start
        else:
            start, follows[end] = end, history[-1].stop if history else 0
        histories[index] = tuple(history := [*history, slice(start, end + reading.length - shared)])
        runs.append(np.pad(np.concatenate([reading.prompt, reading.response])[shared:], (0, -reading.length % align)))
        end += len(runs[-1])

    segments = []
    lineage: dict[int, tuple[slice, ...]] = {0: ()}  # by where a segment stops, its ancestors and itself
    for start, stop in pairwise(sorted({*follows, *follows.values(), end})):
        segments.append(_Segment(start, stop, lineage[follows.get(start, start)]))
        lineage[stop] = (*segments[-1].prefixes, slice(start, stop))
    return np.concatenate(runs), segments, [histories[index] for index in range(len(readings))]


def _first_tokens(history: Sequence[slice], count: int) -> list[slice]:
    parts = []
    for part in history:
        if count > 0:
            parts.append(slice(part.start, min(part.stop, part.start + count)))
        count -= part.stop - part.start
    return parts


def _cut(segments: Sequence[_Segment], cp: int) -> list[list[tuple[_Segment, int, int]]]:
    """Give each CP rank an early and a late piece of each segment, so that all have the same attention work.

    Leftover tokens go round the ranks in turn. The ranks end up equally long, and no segment needs padding.
    """
    pieces: list[list[tuple[_Segment, int, int]]] = [[] for _ in range(cp)]
    for segment in segments:
        each, leftover = divmod(segment.stop - segment.start, cp)
        front, back = segment.start, segment.stop
        for rank, mine in enumerate(pieces):
            count = each + ((rank - segment.start) % cp < leftover)
            early = count // 2 if rank < cp - 1 else count  # the last rank's two pieces meet in the middle
            ranges = [(front, front + early), (back - count + early, back)]
            mine += [(segment, start, stop) for start, stop in ranges if start < stop]
            front, back = front + early, back - count + early
    return pieces
