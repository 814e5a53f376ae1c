"""Stream a sharded model as whole tensors under their Hugging Face names, a bounded bucket at a time.

Every name appears once, no bucket is empty, and each tensor is a copy that later steps leave alone.
"""

import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl import lockstep
from megatron_rl.ambient import torch_defaults
from megatron_rl.bridges.pieces import Piece
from megatron_rl.errors import InputError
from megatron_rl.ranks import gather
from megatron_rl.weights.exchange import Exchange, Sources, piece_bytes, to_every_rank

BUCKET_BYTES = 256 << 20


class Naming(Protocol):
    def unit(self, piece: Piece) -> str:
        """The pieces of one unit travel in one bucket."""

    def to_hf(self, parts: Mapping[Piece, Tensor]) -> dict[str, Tensor]:
        """Join all the pieces of some units into new tensors."""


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


def plan_shared_buckets(loads: Mapping[str, Mapping[int, int]], limit: int) -> list[list[str]]:
    """Put each name in an early bucket in which no rank would have more than `limit` bytes, or else only that name's.

    Args:
        loads: For each name, the bytes that it takes on each rank. Names of different ranks fill a bucket side by side.
    """
    buckets: dict[int, list[str]] = defaultdict(list)
    filled: dict[int, Counter[int]] = defaultdict(Counter)
    reached: Counter[tuple[int, ...]] = Counter()  # the bucket from which the names of the same ranks go on
    for name, load in loads.items():
        at = reached[ranks := tuple(load)]
        while any(0 < filled[at][rank] > limit - size for rank, size in load.items()):
            at += 1
        reached[ranks] = at
        buckets[at].append(name)
        filled[at].update(load)
    return list(buckets.values())


class Exporter:
    """Building one is a collective, and so is each bucket.

    Args:
        pieces: Those that this rank holds, whose current values `read` returns.

    Attributes:
        holders: For each unit, its pieces and the ranks that hold each.
        nodes: The name of each rank's machine.
    """

    def __init__(
        self, pieces: Iterable[Piece], read: Callable[[Piece], Tensor], naming: Naming, device: torch.device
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
        # Layer by layer, so that a writer that joins a layer's tensors holds one layer at a time.
        in_order = sorted(self.holders, key=lambda unit: next(iter(self.holders[unit])).layer or 0)
        sizes = {unit: self.unit_bytes(unit) for unit in in_order}
        wanted, first_version = True, version()
        bucket: dict[str, Tensor] = {}
        for units in [*plan_buckets(sizes, bucket_bytes), None]:
            if wanted:
                try:
                    yield bucket
                except GeneratorExit:
                    wanted = False
            bucket = {}  # its memory may serve the next one
            if units is None or not dist.is_initialized():
                return
            with lockstep.watched(), torch_defaults():  # for each bucket, since the caller's code runs in between
                if not (receivers := [rank for rank, wants in enumerate(gather(wanted)) if wants]):
                    return
                if version() != first_version:
                    raise InputError("The weights changed in the middle of an export, which would mix two versions.")
                holders = {piece: ranks for unit in units for piece, ranks in self.holders[unit].items()}
                with lockstep.watched(sends=True):
                    bucket = self._gather(holders, receivers)

    def _gather(self, holders: Mapping[Piece, list[int]], receivers: list[int]) -> dict[str, Tensor]:
        """The order of the tensors does not depend on who receives them."""
        if len(receivers) == len(self.nodes):
            parts = dict(to_every_rank(holders, self.read, self.device))
        else:
            parts = dict(Exchange(holders, Sources(receivers, self.nodes)).run(self.read, self.device))
        return self._naming.to_hf({piece: parts[piece] for piece in holders if piece in parts})
