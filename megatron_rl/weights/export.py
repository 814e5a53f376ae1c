"""Stream a sharded model as whole tensors under their Hugging Face names, a bounded bucket at a time.

Every name appears once, no bucket is empty, and each tensor is a copy that later steps leave alone.
"""

import math
import socket
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl import lockstep
from megatron_rl.errors import InputError
from megatron_rl.ranks import gather

if TYPE_CHECKING:
    from megatron_rl.bridges.pieces import Piece

BUCKET_BYTES = 256 << 20


class Naming(Protocol):
    def unit(self, piece: "Piece") -> str:
        """The pieces of one unit travel in one bucket."""

    def to_hf(self, parts: Mapping["Piece", Tensor]) -> dict[str, Tensor]:
        """Join all the pieces of some units into new tensors."""


def piece_bytes(piece: "Piece") -> int:
    return math.prod(piece.shape) * piece.dtype.itemsize


def plan_buckets(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """Cut the names, in order, into buckets of at most `limit` bytes. One that is larger goes alone."""
    buckets: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            buckets.append([])
            room = limit
        buckets[-1].append(name)
        room -= size
    return buckets


class Exporter:
    """Building one is a collective, and so is each bucket.

    Args:
        pieces: Those that this rank holds, whose current values `read` returns.

    Attributes:
        holders: For each unit, its pieces and the ranks that hold each.
        nodes: The name of each rank's machine.
    """

    def __init__(
        self, pieces: Iterable["Piece"], read: Callable[["Piece"], Tensor], naming: Naming, device: torch.device
    ) -> None:
        self.read, self._naming, self.device = read, naming, device
        self.holders: dict[str, dict[Piece, list[int]]] = defaultdict(dict)
        self.nodes = gather(socket.gethostname())
        for rank, theirs in enumerate(gather([(naming.unit(piece), piece) for piece in pieces])):
            for unit, piece in theirs:
                self.holders[unit].setdefault(piece, []).append(rank)

    def unit_bytes(self, unit: str) -> int:
        return sum(map(piece_bytes, self.holders[unit]))

    def stream(self, bucket_bytes: int, version: Callable[[], int]) -> Generator[dict[str, Tensor], None, None]:
        """Yield every bucket on every rank. A rank that closes the stream goes on serving those that have not."""
        buckets = self._buckets(bucket_bytes, version)
        next(buckets)  # closing a generator that has not started would run none of its code
        return buckets

    def _buckets(self, bucket_bytes: int, version: Callable[[], int]) -> Generator[dict[str, Tensor], None, None]:
        sizes = {unit: self.unit_bytes(unit) for unit in self.holders}
        wanted, first_version = True, version()
        for names in [[], *plan_buckets(sizes, bucket_bytes)]:
            if names and not (dist.is_initialized() and any(gather(wanted))):
                return
            if version() != first_version:
                raise InputError("The weights changed in the middle of an export, which would mix two versions.")
            with lockstep.watched():
                bucket = self._gather(names)
            if wanted:
                try:
                    yield bucket
                except GeneratorExit:
                    wanted = False
            del bucket

    @torch.no_grad()
    def _gather(self, names: list[str]) -> dict[str, Tensor]:
        """One broadcast from each rank that has something to send, however many tensors that is."""
        sends: dict[tuple[int, torch.dtype], list[Piece]] = defaultdict(list)
        for name in names:
            for piece, ranks in self.holders[name].items():
                sends[ranks[0], piece.dtype].append(piece)
        received: dict[Piece, Tensor] = {}
        for (rank, dtype), pieces in sends.items():
            counts = [math.prod(piece.shape) for piece in pieces]
            if rank == dist.get_rank():
                flat = torch.cat([self.read(piece).flatten() for piece in pieces])
            else:
                flat = torch.empty(sum(counts), dtype=dtype, device=self.device)
            dist.broadcast(flat, rank)
            received.update(
                (piece, part.view(piece.shape)) for piece, part in zip(pieces, flat.split(counts), strict=True)
            )
        return self._naming.to_hf(received)
