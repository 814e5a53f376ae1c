"""Run a loss's `prepare` once, on rank 0, with the whole step in the caller's order.

One rank of each DP rank sends its samples, without their routes and teacher data. Only the ranks that evaluate the
loss get an answer, which holds only the fields that changed. A failure is raised on every rank.
"""

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch

from megatron_rl import lockstep
from megatron_rl.errors import InputError, LossError
from megatron_rl.losses import LossBase
from megatron_rl.losses.prepare import changed
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import ParallelInfo, broadcast, gather, receive, send, together
from megatron_rl.step.models import RankModels
from megatron_rl.step.objective import describe_failure


def prepare_step(models: RankModels, batch: RankBatch, loss: LossBase, call_number: int) -> RankBatch:
    """Score the batch, and return it as the loss has prepared it."""
    info, ranks = models.info, gather(models.info)
    is_critic = loss.head == "value"
    scores = [models.values(batch)] if is_critic else models.scores(batch, entropy=loss._prepares_from_entropies)
    with together():
        share = _pack(batch, scores) if info.holds_output else b""
    shares = _to_first_rank(share, info, ranks)
    with together():
        indices, samples, *scores = _unpack(shares)
        if info.rank == 0 and batch.summary.starts:  # with local inputs, nothing has seen the whole step yet
            loss.check(samples)
    answers, failure = [], None
    if info.rank == 0:
        try:
            with models.policy.device.seeded(hash((call_number,)) % 2**32), torch.enable_grad():
                changes = loss._changes(samples, *scores)
            answers = [cloudpickle.dumps([changes[index] for index in own]) for own in indices]
        except Exception as error:
            failure = f"{type(loss).__name__} could not prepare the step. {describe_failure(error)}"
    if failure := broadcast(failure):
        raise LossError(failure)
    if (answer := _to_last_stage(answers, info, ranks)) is None:
        return batch
    return dataclasses.replace(batch, samples=list(map(changed, batch, pickle.loads(answer))))


def _pack(batch: RankBatch, scores: Sequence[list[torch.Tensor]]) -> bytes:
    light = [sample.replace(routed_experts=None, teacher_hidden=None, teacher_topk=None) for sample in batch]
    groups = [sample.group for sample in batch]
    try:
        share = cloudpickle.dumps((batch.indices, light, *([one.numpy() for one in column] for column in scores)))
        copies = pickle.loads(cloudpickle.dumps(groups))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"A loss's prepare gets pickled samples, so remove this from them: {error}") from error
    for group, copy in zip(groups, copies, strict=True):
        if copy != group:  # its samples from two ranks would silently be two groups
            raise InputError(f"The group {group!r} does not equal a copy of itself. Use a number, a string or a tuple.")
    return share


def _unpack(shares: list[bytes]) -> list[list[Any]]:
    """Return each share's indices, and then the samples and each kind of score in the call's order. Empty `shares`."""
    indices, rows = [], dict[int, Any]()
    while shares:
        own, samples, *scores = pickle.loads(shares.pop(0))
        indices.append(own)
        rows.update(zip(own, zip(samples, *(map(torch.tensor, column) for column in scores), strict=True), strict=True))
    columns = zip(*(rows[index] for index in range(len(rows))), strict=True)
    return [indices, *map(list, columns)] if rows else [[], []]


def _to_first_rank(share: bytes, info: ParallelInfo, ranks: Sequence[ParallelInfo]) -> list[bytes]:
    """Return on rank 0 each DP rank's share. A gather would make room there for the largest share from every rank."""
    with lockstep.watched(sends=True):
        if info.rank == 0:
            holders = sorted((one for one in ranks if one.holds_output), key=lambda one: one.dp_rank)
            return [receive(one.rank) if one.rank else share for one in holders]
        if info.holds_output:
            send(share, 0)
        return []


def _to_last_stage(answers: list[bytes], info: ParallelInfo, ranks: Sequence[ParallelInfo]) -> bytes | None:
    """Give each rank of the last pipeline stage its DP rank's answer."""
    last = [one for one in ranks if one.pp_rank == one.pp_size - 1]
    with lockstep.watched(sends=True):
        for one in last if info.rank == 0 else ():
            if one.rank:
                send(answers[one.dp_rank], one.rank)
        if info not in last:
            return None
        return receive(0) if info.rank else answers[info.dp_rank]
