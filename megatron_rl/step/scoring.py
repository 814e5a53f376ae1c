"""Forward-only passes. Their results exist on the last pipeline stage, in host memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.kernels.head import Head
from megatron_rl.model.head import OnOutput, TrainedRows
from megatron_rl.packing.plan import RankBatch
from megatron_rl.step.policy import ShardedCritic, ShardedPolicy

Read = Callable[[TrainedRows, Any], Tensor]


def _into(found: dict[int, Tensor], read: Read) -> OnOutput:
    def keep(rows: TrainedRows, head: Any) -> None:
        parts = read(rows, head).to("cpu", non_blocking=True).split(rows.pack.lengths)
        found.update(zip(rows.members, parts, strict=True))

    return keep


def score(model: Backend, batch: RankBatch, read: Read, *, replay: bool = False) -> dict[int, Tensor]:
    """For each place in the batch that ran, return the entries of `read(rows, head)` at the sample's trained tokens."""
    found: dict[int, Tensor] = {}
    model.forward(batch, _into(found, read), replay=replay)
    model.device.synchronize()
    return found


def unmask(
    batch: RankBatch, found: Mapping[int, Tensor], *shape: int, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """Return an entry for every response token of every sample, with 0 where there is none."""
    results = [torch.zeros((len(sample.response), *shape), dtype=dtype) for sample in batch]
    for at, values in found.items():
        results[at][batch[at].trained] = values
    return results


def _logprobs(rows: TrainedRows, head: Head) -> Tensor:
    return ShardedPolicy(rows, head).logprobs


def compute_logprobs(model: Backend, batch: RankBatch, *, replay: bool = False) -> list[Tensor]:
    return unmask(batch, score(model, batch, _logprobs, replay=replay))


def compute_logprobs_and_routes(model: Backend, batch: RankBatch) -> tuple[list[Tensor], list[Tensor]]:
    found: dict[int, Tensor] = {}
    routes = model.record_routes(batch, _into(found, _logprobs))
    model.device.synchronize()
    return unmask(batch, found), routes


def compute_values(model: Backend, batch: RankBatch) -> list[Tensor]:
    return unmask(batch, score(model, batch, lambda rows, head: ShardedCritic(rows, head).values))
