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


def score(model: Backend, batch: RankBatch, read: Read) -> dict[int, Tensor]:
    """For each place in the batch that ran, return the entries of `read(rows, head)` at the sample's trained tokens."""
    found: dict[int, Tensor] = {}
    model.forward(batch, _into(found, read))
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


def _logprobs_and_entropy(rows: TrainedRows, head: Head) -> Tensor:
    policy = ShardedPolicy(rows, head, with_entropy=True)
    return torch.stack([policy.logprobs, policy.entropy()], 1)


def compute_logprobs(model: Backend, batch: RankBatch) -> list[Tensor]:
    """The routers choose for themselves, as those of a reference or a teacher do."""
    return unmask(batch, score(model, batch, _logprobs))


def compute_scores(model: Backend, batch: RankBatch, *, entropy: bool, routes: bool) -> tuple[list[Tensor], ...]:
    """Return the policy's log-probs, followed by its entropies and its routes if they are asked for."""
    found: dict[int, Tensor] = {}
    keep, chosen = _into(found, _logprobs_and_entropy if entropy else _logprobs), []
    if routes:
        chosen.append(model.record_routes(batch, keep))
    else:
        model.forward(batch, keep, replay=True)
    model.device.synchronize()
    columns = [{at: both[:, column] for at, both in found.items()} for column in (0, 1)] if entropy else [found]
    return *(unmask(batch, column) for column in columns), *chosen


def compute_values(model: Backend, batch: RankBatch) -> list[Tensor]:
    return unmask(batch, score(model, batch, lambda rows, head: ShardedCritic(rows, head).values))
