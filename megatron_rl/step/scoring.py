"""Forward-only passes. Their results exist on the last pipeline stage, in host memory."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from megatron_rl.backend.megatron.schedule import run_schedule
from megatron_rl.model.model import Model
from megatron_rl.model.routing import Routing
from megatron_rl.model.rows import TrainedRows
from megatron_rl.packing.plan import RankBatch
from megatron_rl.step.policy import ShardedCritic, ShardedPolicy


def score(
    model: Model, batch: RankBatch, read: Callable[[TrainedRows], Tensor], routing: Routing | None = None
) -> dict[int, Tensor]:
    """For each place in the batch that ran, return the entries of `read(rows)` at that sample's trained tokens."""
    found: dict[int, Tensor] = {}

    def finish(members: list[int], rows: TrainedRows) -> None:
        if members:
            found.update(zip(members, read(rows).to("cpu", non_blocking=True).split(rows.pack.lengths), strict=True))

    run_schedule(model, batch, finish, routing=routing)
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


def compute_logprobs(model: Model, batch: RankBatch, routing: Routing | None = None) -> list[Tensor]:
    return unmask(batch, score(model, batch, lambda rows: ShardedPolicy(rows).logprobs, routing))


def compute_values(model: Model, batch: RankBatch) -> list[Tensor]:
    return unmask(batch, score(model, batch, lambda rows: ShardedCritic(rows).values))
