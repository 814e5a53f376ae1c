"""The weights that were sent last, which a delta is taken against. The ranks keep one copy between them, on the host.

Each unit has one owner, a rank that already holds some of it. So an expert is compared where it is trained.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor

from megatron_rl.weights.bucket import Bucket, Entry
from megatron_rl.weights.exchange import Exchange, Sources
from megatron_rl.weights.export import Exporter, plan_buckets
from megatron_rl.weights.source import Gathering, ShardedSource


@dataclass
class Baseline:
    """Attributes:
    name: Of these weights, which is new at each update. None while the copy is not whole.
    buckets: This rank's share of the copy.
    unreadable: For each server that took these weights, by URL, the tensors to which it cannot apply a delta.
    """

    name: str | None = None
    buckets: dict[tuple[Entry, ...], Tensor] = field(default_factory=dict)
    unreadable: dict[str, set[str]] = field(default_factory=dict)


def own_buckets(source: ShardedSource, bucket_bytes: int) -> Iterator[Bucket]:
    """Yield the units that this rank owns, on its device. Every rank must run it to its end."""
    exporter, lane = source.exporter, set(source.lane(by_stage=True))
    owned = _owners(exporter, lane)
    sources = {owner: Sources([owner], exporter.nodes) for owner in owned}
    # Every owner gets a bucket before any of them works on it, so that they work at the same time.
    for turn in zip_longest(*(plan_buckets(sizes, bucket_bytes) for sizes in owned.values()), fillvalue=()):
        bucket = None
        for owner, units in zip(owned, turn, strict=True):
            held = (pair for unit in units for pair in exporter.holders[unit].items())
            holders = {piece: [rank for rank in ranks if rank in lane] for piece, ranks in held}
            step = Gathering(Exchange(holders, sources[owner]), source.converter)
            filled = step.fill(torch.empty(step.layout.nbytes, dtype=torch.uint8, device=exporter.device), exporter)
            if step.layout.entries:
                bucket = filled
        if bucket is not None:
            yield bucket


def _owners(exporter: Exporter, lane: set[int]) -> dict[int, dict[str, int]]:
    """Return each owner's units, with their sizes. The units with the fewest holders choose first."""
    candidates = {
        unit: [rank for ranks in pieces.values() for rank in ranks if rank in lane]
        for unit, pieces in exporter.holders.items()
        if next(iter(pieces.values()))[0] in lane
    }
    sizes = {unit: exporter.unit_bytes(unit) for unit in candidates}
    owned: dict[int, dict[str, int]] = defaultdict(dict)
    load: Counter[int] = Counter()
    for unit in sorted(candidates, key=lambda unit: (len(set(candidates[unit])), -sizes[unit])):
        owner = min(candidates[unit], key=load.__getitem__)
        owned[owner][unit] = sizes[unit]
        load[owner] += sizes[unit]
    return owned
