"""Bring the pieces of one bucket together on the ranks that need them. Every export and weight update gathers so.

A piece crosses the network only to a node that has no holder of it, and then once. A bucket takes one batch of
point-to-point messages, however many tensors it has, and a second if such pieces are passed on within a node. Each rank
makes the same plan by itself. An export that every rank reads is broadcast instead.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.bridges.pieces import Piece
from megatron_rl.weights.bucket import Layout


def piece_bytes(piece: Piece) -> int:
    return math.prod(piece.shape) * piece.dtype.itemsize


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

    def only(self, receivers: Sequence[int]) -> "Sources":
        """Return one for other receivers, which shares this one's count of each rank's use."""
        other = Sources(receivers, self._nodes)
        other._sent, other._imported = self._sent, self._imported
        return other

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
    """The pieces of a bucket that the same ranks hold and the same ranks get, as they lie in one message."""

    pieces: dict[str, Piece]
    layout: Layout
    source: int  # where this rank gets it, which may be from itself
    targets: list[int]  # whom this rank sends it to
    second_hand: bool  # whether the source must first get it too


class Exchange:
    """Args:
    holders: The bucket's pieces, each with the ranks that hold it and will run this exchange.
    apart: For a piece that only some of the receivers get, the `Sources` of those.

    Attributes:
    wanted: The pieces that this rank gets.
    """

    def __init__(
        self, holders: Mapping[Piece, Sequence[int]], sources: Sources, apart: Mapping[Piece, Sources] = {}
    ) -> None:
        self._rank = rank = dist.get_rank()
        self._parcels: list[_Parcel] = []
        self.wanted: list[Piece] = []
        by_holders: dict[tuple[tuple[int, ...], Sources], dict[str, Piece]] = defaultdict(dict)
        for number, (piece, ranks) in enumerate(holders.items()):
            by_holders[tuple(ranks), apart.get(piece, sources)][str(number)] = piece
        for (ranks, own_sources), pieces in by_holders.items():
            chosen = own_sources.choose(ranks, sum(map(piece_bytes, pieces.values())))
            source, targets = chosen.get(rank, rank), [to for to, by in chosen.items() if by == rank != to]
            if targets or source != rank:
                layout = Layout({key: (piece.shape, piece.dtype) for key, piece in pieces.items()})
                self._parcels.append(_Parcel(pieces, layout, source, targets, second_hand=source not in ranks))
            if rank in chosen:
                self.wanted += pieces.values()

    def run(self, read: Callable[[Piece], Tensor], device: torch.device) -> Iterator[tuple[Piece, Tensor]]:
        """Send and receive, and return the `wanted` pieces. This rank's own are read one by one, and not copied."""
        from_holders: list[dist.P2POp] = []
        passed_on: list[dist.P2POp] = []
        arriving: dict[Piece, Tensor] = {}
        for parcel in self._parcels:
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
        return ((piece, arriving[piece] if piece in arriving else read(piece)) for piece in self.wanted)


def to_every_rank(
    holders: Mapping[Piece, Sequence[int]], read: Callable[[Piece], Tensor], device: torch.device
) -> Iterator[tuple[Piece, Tensor]]:
    """In an `Exchange` a holder would send a copy to each node. A broadcast is passed on from rank to rank."""
    by_source: dict[int, dict[str, Piece]] = defaultdict(dict)
    for number, (piece, ranks) in enumerate(holders.items()):
        if len(ranks) == dist.get_world_size():
            yield piece, read(piece)
        else:
            by_source[ranks[0]][str(number)] = piece
    for source, pieces in by_source.items():
        layout = Layout({key: (piece.shape, piece.dtype) for key, piece in pieces.items()})
        message = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
        parts = {pieces[key]: view for key, view in layout.views(message).items()}
        if source == dist.get_rank():
            for piece, part in parts.items():
                part.copy_(read(piece))
        dist.broadcast(message, source)
        yield from parts.items()
