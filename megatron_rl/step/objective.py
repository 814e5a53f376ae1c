"""Evaluate a loss on each micro-batch, and turn its values into a gradient that no layout can change.

Each micro-batch adds an unnormalized sum to the gradient. The optimizer divides the total once, by `denominator`.
"""

import traceback
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from megatron_rl.backend.megatron.schedule import run_schedule
from megatron_rl.errors import InputError, LossError
from megatron_rl.losses.base import LossBase, Metric, PolicyOutput, Reduction
from megatron_rl.losses.batch import LossBatch
from megatron_rl.losses.evaluate import evaluate
from megatron_rl.losses.parameters import StrayLeaves
from megatron_rl.model.aux_loss import AuxLoss
from megatron_rl.model.model import Model
from megatron_rl.model.routing import Routing
from megatron_rl.model.rows import TrainedRows
from megatron_rl.packing.plan import RankBatch, Summary
from megatron_rl.ranks import ParallelInfo, gather
from megatron_rl.sample import Sample
from megatron_rl.step.metrics import Totals
from megatron_rl.step.policy import Lessons, ShardedCritic, ShardedPolicy

_WORKER_METRICS = ("loss", "grad_norm", "lr", "skipped_step")


def denominator(reduction: Reduction, summary: Summary) -> int:
    return summary.trained_tokens if reduction == "token_mean" else summary.samples


def accumulate_gradients(
    model: Model,
    wrapped: Sequence[torch.nn.Module],
    batch: RankBatch,
    loss: LossBase,
    lessons: Lessons | None,
    info: ParallelInfo,
    call_number: int,
) -> Totals:
    """Run the forward and backward passes, and return the whole call's metrics on every rank."""
    totals = Totals()
    failures: list[str] = []
    strays = StrayLeaves(model.chunks[-1].parameters())

    def finish(members: list[int], rows: TrainedRows) -> Tensor:
        # Filler, or a micro-batch whose loss failed, still goes backward through every collective that peers wait in.
        nothing = rows.hidden[:0].sum()
        if not members:
            return nothing
        policy = ShardedCritic(rows) if model.is_critic else ShardedPolicy(rows, lessons, members)
        samples, indices = [batch[at] for at in members], [batch.indices[at] for at in members]
        loss_batch = LossBatch(
            samples,
            indices=indices,
            device=model.device.place,
            logprobs=lambda: policy.logprobs,
            whole_groups=loss.whole_groups,
            samples_per_token=batch.summary.samples / batch.summary.trained_tokens,
        )
        try:
            # The TP and CP ranks each evaluate this loss, so any random numbers that it draws must be the same.
            with model.device.seeded(hash((call_number, indices[0])) % 2**32):
                total = _evaluate(loss, policy, loss_batch, totals)
        except Exception as error:
            detail = str(error) if isinstance(error, InputError) else "\n" + traceback.format_exc()
            failures.append(f"rank {info.rank}: {type(loss).__name__} failed on samples{indices}. {detail}")
            return nothing
        strays.search(total, rows.hidden)
        totals.add("tokens/computed", Metric(torch.tensor(rows.pack.computed_tokens), "sum"), loss_batch)
        if not model.is_critic and (gap := _sampler_gap(model, samples, rows, policy)) is not None:
            totals.add("logprob_gap/mean", Metric(gap), loss_batch)
            totals.add("logprob_gap/max", Metric(gap, "max"), loss_batch)
        return total + nothing

    routing = Routing(model, batch) if model.family.experts else None
    balance = AuxLoss(model, loss.reduction) if model.config.moe.aux_loss_coef else None
    with balance.installed() if balance else nullcontext():
        run_schedule(model, batch, finish, wrapped=wrapped, routing=routing)
    try:
        strays.check()
    except InputError as error:
        failures.append(f"rank {info.rank}: {type(loss).__name__} cannot be trained. {error}")
    combined = Totals.of_call(batch.summary, denominator(loss.reduction, batch.summary))
    for theirs, errors in gather((totals.on_host() if info.holds_output else Totals(), failures)):
        if errors:
            raise LossError(errors[0])
        combined.merge(theirs)
    if routing:
        routing.report(combined)
    if balance:
        combined.add_share("routing/aux_loss", balance.total(), combined.denominator)
    return combined


def _sampler_gap(model: Model, samples: Sequence[Sample], rows: TrainedRows, policy: PolicyOutput) -> Tensor | None:
    """Return the distance from the sampler's log-probs, at the tokens of those samples that have them."""
    pairs = [
        (ours, sample.rollout_logprobs[sample.trained])
        for sample, ours in zip(samples, policy.logprobs.detach().split(rows.pack.lengths), strict=True)
        if sample.rollout_logprobs is not None
    ]
    if not pairs:
        return None
    ours, theirs = map(torch.cat, zip(*pairs, strict=True))
    return (ours - model.on_device(theirs)).abs()


def _evaluate(loss: LossBase, policy: PolicyOutput, loss_batch: LossBatch, totals: Totals) -> Tensor:
    output = evaluate(loss, policy, loss_batch)
    total = output.values.sum()
    for name, metric in output.metrics.items():
        if name in _WORKER_METRICS:
            raise InputError(f"The worker reports {name!r} itself. Give the metric another name.")
        totals.add(name, metric if isinstance(metric, Metric) else Metric(metric), loss_batch)
    totals.add_loss(total)
    return total
