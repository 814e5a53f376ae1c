"""Bring a sharded model together, a bucket at a time, on the ranks that will send it on.

A bucket takes one batch of point-to-point messages, however many tensors it has. A rank holds two buffers, and at most
one more bucket of pieces on their way in or out. The plan is made once, and is the same on all ranks of a lane.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.export import Exporter, plan_buckets

if TYPE_CHECKING:
    from megatron_rl.bridges.convert import Converter, Placement
    from megatron_rl.bridges.pieces import Piece


class _Parcel(NamedTuple):
    """The pieces of a bucket that the same ranks hold, as they lie in one message."""

    pieces: dict[str, "Piece"]
    layout: Layout
    source: int  # where this rank gets it, which may be from itself
    targets: list[int]  # whom this rank sends it to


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
        self._lane, self._receivers = set(lane), receivers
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
            sources = {to: to if to in holders else holders[at % len(holders)] for at, to in enumerate(self._receivers)}
            targets = [to for to, source in sources.items() if source == self._rank != to]
            if targets or self._rank in sources:
                layout = Layout({key: (piece.shape, piece.dtype) for key, piece in pieces.items()})
                parcels.append(_Parcel(pieces, layout, sources.get(self._rank, self._rank), targets))
        wanted = [piece for parcel in parcels for piece in parcel.pieces.values() if self._rank in self._receivers]
        shapes = {name: (shape, p.dtype) for p in wanted for name, shape in self._converter.hf_shapes(p).items()}
        return _Step(Layout(shapes), parcels, {piece: self._converter.placements(piece) for piece in wanted})

    def buckets(self, allocate: Callable[[int], Tensor]) -> Iterator[Bucket]:
        """Every rank of the lane must run it to its end. Only the receivers are given anything.

        A bucket stays intact while the next one is made, and is overwritten by the one after that.
        """
        sizes = [step.layout.nbytes for step in self._steps]
        buffers = [allocate(size) for turn in (0, 1) if (size := max(sizes[turn::2], default=0))]
        for number, step in enumerate(self._steps):
            buffer = buffers[number % 2][: step.layout.nbytes] if buffers else None
            self._run(step, {} if buffer is None else step.layout.views(buffer))
            if buffer is not None:
                yield Bucket(step.layout, buffer)

    @torch.no_grad()
    def _run(self, step: _Step, tensors: dict[str, Tensor]) -> None:
        read, device = self._exporter.read, self._exporter.device
        messages: list[dist.P2POp] = []
        arriving: dict[Piece, Tensor] = {}
        for parcel in step.parcels:
            if parcel.targets or parcel.source != self._rank:
                message = torch.empty(parcel.layout.nbytes, dtype=torch.uint8, device=device)
                parts = {parcel.pieces[key]: view for key, view in parcel.layout.views(message).items()}
                if parcel.targets:
                    for piece, part in parts.items():
                        part.copy_(read(piece))
                    messages += [dist.P2POp(dist.isend, message, target) for target in parcel.targets]
                else:
                    messages.append(dist.P2POp(dist.irecv, message, parcel.source))
                arriving |= parts
        for work in dist.batch_isend_irecv(messages) if messages else ():
            work.wait()
        for piece, placements in step.placements.items():
            part = arriving[piece] if piece in arriving else read(piece)
            for placement in placements:
                placement.copy(part, tensors)
        if device.type == "cuda":  # another process or thread reads the buffer next
            torch.cuda.current_stream(device).synchronize()
