"""Bring a sharded model together, a bucket at a time, on the ranks that will send it on.

A piece crosses the network only to a node that has no holder of it, and then once. A bucket takes one batch of
point-to-point messages, however many tensors it has, and a second if such pieces are passed on within a node. A rank
holds two buffers, and at most one more bucket of pieces on their way in or out. The plan is made once, and is the same
on all ranks of a lane.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.export import Exporter, piece_bytes, plan_buckets

if TYPE_CHECKING:
    from megatron_rl.bridges.convert import Converter, Placement
    from megatron_rl.bridges.pieces import Piece


class Sources:
    """Chooses where each receiver gets a piece. Of the ranks that are equally near, it takes the least used so far.

    Args:
        nodes: The name of each rank's machine.
    """

    def __init__(self, receivers: Sequence[int], nodes: Sequence[str]) -> None:
        self._nodes = nodes
        self._receivers: dict[str, list[int]] = defaultdict(list)
        for receiver in receivers:
            self._receivers[nodes[receiver]].append(receiver)
        self._sent: Counter[int] = Counter()
        self._imported: Counter[int] = Counter()  # from other nodes

    def choose(self, holders: Sequence[int], size: int) -> dict[int, int]:
        """Return each receiver's source: itself, a holder, or a receiver on its node whose source is a holder."""
        sources: dict[int, int] = {}
        for node, receivers in self._receivers.items():
            near = [holder for holder in holders if self._nodes[holder] == node]
            if not near:
                near = [importer := _least_used(receivers, self._imported, size)]
                sources[importer] = _least_used(holders, self._sent, size)
            for receiver in receivers:
                if receiver not in sources:
                    sources[receiver] = receiver if receiver in near else _least_used(near, self._sent, size)
        return sources


def _least_used(ranks: Sequence[int], used: Counter[int], size: int) -> int:
    chosen = min(ranks, key=used.__getitem__)
    used[chosen] += size
    return chosen


class _Parcel(NamedTuple):
    """The pieces of a bucket that the same ranks hold, as they lie in one message."""

    pieces: dict[str, "Piece"]
    layout: Layout
    source: int  # where this rank gets it, which may be from itself
    targets: list[int]  # whom this rank sends it to
    second_hand: bool  # whether the source must first get it too


class _Step(NamedTuple):
    layout: Layout
    parcels: list[_Parcel]
    placements: dict["Piece", list["Placement"]]


class Exchange:
    """Args:
    lane: The ranks that work together. They bring the units whose first holder is among them.
    receivers: Those of them that get every bucket.
    """

    def __init__(
        self, exporter: Exporter, converter: "Converter", lane: Collection[int], receivers: Sequence[int], limit: int
    ) -> None:
        self._exporter, self._converter, self._rank = exporter, converter, dist.get_rank()
        self._lane, self._receives = set(lane), self._rank in receivers
        self._sources = Sources(receivers, exporter.nodes)
        turns: dict[int, int] = defaultdict(int)
        order: dict[str, int] = {}
        for unit, pieces in exporter.holders.items():
            if (first := next(iter(pieces.values()))[0]) in self._lane:
                order[unit] = turns[first] = turns[first] + 1
        # The holders take turns, so that the experts of a bucket come over many links and not over one.
        sizes = {unit: exporter.unit_bytes(unit) for unit in sorted(order, key=order.__getitem__)}
        self._steps = [self._plan(units) for units in plan_buckets(sizes, limit)]

    def _plan(self, units: list[str]) -> _Step:
        by_holders: dict[tuple[int, ...], dict[str, Piece]] = defaultdict(dict)
        for unit in units:
            for piece, ranks in self._exporter.holders[unit].items():
                pieces = by_holders[tuple(rank for rank in ranks if rank in self._lane)]
                pieces[str(len(pieces))] = piece
        parcels = []
        for holders, pieces in by_holders.items():
            sources = self._sources.choose(holders, sum(map(piece_bytes, pieces.values())))
            targets = [to for to, source in sources.items() if source == self._rank != to]
            if targets or self._receives:
                layout = Layout({key: (piece.shape, piece.dtype) for key, piece in pieces.items()})
                source = sources.get(self._rank, self._rank)
                parcels.append(_Parcel(pieces, layout, source, targets, second_hand=source not in holders))
        wanted = [piece for parcel in parcels for piece in parcel.pieces.values() if self._receives]
        shapes = {name: (shape, p.dtype) for p in wanted for name, shape in self._converter.hf_shapes(p).items()}
        return _Step(Layout(shapes), parcels, {piece: self._converter.placements(piece) for piece in wanted})

    def buckets(self, allocate: Callable[[int], Tensor]) -> Iterator[Bucket]:
        """Every rank of the lane must run it to its end. One that is no receiver is given empty buckets.

        A bucket stays intact while the next one is made, and is overwritten by the one after that.
        """
        sizes = [step.layout.nbytes for step in self._steps]
        buffers = [allocate(size) for turn in (0, 1) if (size := max(sizes[turn::2], default=0))]
        for number, step in enumerate(self._steps):
            buffer = buffers[number % 2][: step.layout.nbytes] if buffers else torch.empty(0, dtype=torch.uint8)
            self._run(step, step.layout.views(buffer))
            yield Bucket(step.layout, buffer)

    @torch.no_grad()
    def _run(self, step: _Step, tensors: dict[str, Tensor]) -> None:
        read, device = self._exporter.read, self._exporter.device
        from_holders: list[dist.P2POp] = []
        passed_on: list[dist.P2POp] = []
        arriving: dict[Piece, Tensor] = {}
        for parcel in step.parcels:
            if parcel.targets or parcel.source != self._rank:
                message = torch.empty(parcel.layout.nbytes, dtype=torch.uint8, device=device)
                parts = {parcel.pieces[key]: view for key, view in parcel.layout.views(message).items()}
                sends = [dist.P2POp(dist.isend, message, target) for target in parcel.targets]
                if parcel.source == self._rank:
                    for piece, part in parts.items():
                        part.copy_(read(piece))
                    from_holders += sends
                else:
                    batch = passed_on if parcel.second_hand else from_holders
                    batch.append(dist.P2POp(dist.irecv, message, parcel.source))
                    passed_on += sends
                arriving |= parts
        for batch in filter(None, (from_holders, passed_on)):
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        for piece, placements in step.placements.items():
            part = arriving[piece] if piece in arriving else read(piece)
            for placement in placements:
                placement.copy(part, tensors)
        if device.type == "cuda":  # another process or thread reads the buffer next
            torch.cuda.current_stream(device).synchronize()
