"""The checks of a call's samples that the ranks make together, before the method runs. Each raises on all of them."""

import zlib
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from megatron_rl.dispatch.modes import World
from megatron_rl.errors import InputError
from megatron_rl.packing.plan import RankBatch
from megatron_rl.packing.validate import check_route_values
from megatron_rl.ranks import ParallelInfo, gather, together
from megatron_rl.sample import Sample


def check_routes(batch: RankBatch, world: World, info: ParallelInfo) -> None:
    """The peers of a DP rank hold the same samples, and divide them among themselves."""
    if not batch.summary.has_routes or (routers := world.costs.routers) is None:
        return
    peers = world.peers(info.dp_rank)
    with together():
        for at in range(peers.index(info.rank), len(batch), len(peers)):
            check_route_values(f"samples[{batch.places[at]}].routed_experts", batch[at].routed_experts, routers)


def check_same_batch(samples: Sequence[Sample]) -> None:
    """Each rank trains on its own share of its own list, so lists that differ would silently lose samples."""
    if len(set(gather(fingerprint(samples)))) > 1:
        raise InputError(
            "The ranks passed different samples. Pass the whole batch on every rank: the worker shares it out. "
            "To pass each DP rank its own share, build the worker with inputs='local'."
        )


def fingerprint(samples: Sequence[Sample]) -> int:
    checksum = 0
    groups: dict[Hashable, int] = {}
    for sample in samples:
        values = [groups.setdefault(sample.group, len(groups)), *(value for _, value in sorted(sample.extra.items()))]
        values += [value for name, value in vars(sample).items() if name != "group"]
        values += vars(sample.teacher_topk).values() if sample.teacher_topk else []
        for value in values:
            if isinstance(value, Tensor):
                plain = value.view(torch.int16) if value.dtype == torch.bfloat16 else value  # NumPy lacks that type
                checksum = zlib.crc32(plain.contiguous().numpy().data, checksum)
            checksum = zlib.crc32(repr(value).encode() if isinstance(value, int | float) else b"|", checksum)
    return checksum
