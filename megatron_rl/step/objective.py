"""Evaluate a loss on each micro-batch, and turn its values into a gradient that no layout can change.

Each micro-batch adds an unnormalized sum to the gradient. The optimizer divides the total once, by `denominator`.
"""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.errors import InputError, LossError
from megatron_rl.losses.base import LossBase, Metric, PolicyOutput, evaluate
from megatron_rl.losses.batch import LossBatch
from megatron_rl.losses.parameters import StrayLeaves, never_trained
from megatron_rl.model.head import TrainedRows
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import ParallelInfo, gather
from megatron_rl.sample import Sample
from megatron_rl.step.loss_parameters import CallParameters, Gradient
from megatron_rl.step.metrics import Totals
from megatron_rl.step.policy import Lessons, ShardedCritic, ShardedPolicy

_WORKER_METRICS = {"loss", "grad_norm", "lr", "skipped_step", "tokens/trained", "tokens/computed", "samples/skipped"}
_WORKER_METRICS |= {"logprob_gap/mean", "logprob_gap/max", "routing/max_load", "routing/mismatch", "routing/aux_loss"}


class Objective:
    """One call's loss on this rank. `accumulate` and `measure` return the whole call's metrics on every rank.

    Args:
        call_number: Seeds the random numbers that the loss draws.
    """

    def __init__(
        self,
        model: Backend,
        batch: RankBatch,
        loss: LossBase,
        lessons: Lessons | None,
        parameters: CallParameters,
        info: ParallelInfo,
        call_number: int,
    ) -> None:
        self._model, self._batch, self._loss, self._lessons = model, batch, loss, lessons
        self._parameters, self._info, self._call_number = parameters, info, call_number
        self._totals, self._failures = Totals(), list[str]()

    def accumulate(self, *, last: bool) -> Totals:
        """Run the forward and backward passes."""
        model, batch = self._model, self._batch
        strays = StrayLeaves(lambda: chain(self._parameters.tensors, *(one.parameters() for one in model.modules())))

        def on_output(rows: TrainedRows, head: Any) -> Tensor | None:
            if (total := self._micro_batch(rows, head)) is not None:
                strays.search(total, rows.hidden)
            return total

        with self._parameters.lent():
            counts = model.forward_backward(batch, on_output, last=last)
        try:
            strays.check()
        except InputError as error:
            self._fail(f"cannot be trained. {error}")
        combined = self._combined()
        if counts:
            combined.add_expert_load(counts.load)
            if batch.summary.has_routes and (decisions := int(counts.load.sum()) // model.family.top_k):
                combined.add_share("routing/mismatch", counts.mismatches, decisions)
            if counts.aux_loss is not None:
                combined.add_share("routing/aux_loss", counts.aux_loss, combined.denominator)
        return combined

    def parameter_gradients(self) -> dict[str, Gradient]:
        """Return what `accumulate` gave the loss's own parameters. A collective."""
        gradients, summary = self._parameters.gradients(), self._batch.summary
        for name in self._parameters.new if summary.skipped_samples < summary.samples else ():
            if gradients[name].total is None:
                raise LossError(never_trained(name))
        return gradients

    def measure(self) -> Totals:
        """Run the forward passes alone."""

        def on_output(rows: TrainedRows, head: Any) -> None:
            # A loss may differentiate its own terms, so it gets a graph, which begins at the head.
            with torch.enable_grad():
                self._micro_batch(replace(rows, hidden=rows.hidden.detach().requires_grad_()), head)

        with self._parameters.lent():
            self._model.forward(self._batch, on_output, replay=True)
        return self._combined()

    def _micro_batch(self, rows: TrainedRows, head: Any) -> Tensor | None:
        """Return the sum of the loss's values, or None if it failed."""
        model, batch, loss, totals = self._model, self._batch, self._loss, self._totals
        is_critic = model.config.model.head == "value"
        policy = ShardedCritic(rows, head) if is_critic else ShardedPolicy(rows, head, self._lessons, with_entropy=True)
        samples, indices = [batch[at] for at in rows.members], [batch.places[at] for at in rows.members]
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
            with model.device.seeded(hash((self._call_number, batch.indices[rows.members[0]])) % 2**32):
                total = _evaluate(loss, policy, loss_batch, totals)
        except Exception as error:
            self._fail(f"failed on samples{indices}. {describe_failure(error)}")
            return None
        totals.add("tokens/computed", Metric(torch.tensor(rows.pack.computed_tokens), "sum"), loss_batch)
        if not is_critic and (gap := _sampler_gap(samples, rows, policy)) is not None:
            totals.add("logprob_gap/mean", Metric(gap), loss_batch)
            totals.add("logprob_gap/max", Metric(gap, "max"), loss_batch)
        return total

    def _fail(self, problem: str) -> None:
        self._failures.append(f"rank {self._info.rank}: {type(self._loss).__name__} {problem}")

    def _combined(self) -> Totals:
        summary = self._batch.summary
        denominator = summary.trained_tokens if self._loss.reduction == "token_mean" else summary.samples
        combined = Totals.of_call(summary, denominator)
        for theirs, errors in gather((self._totals.on_host() if self._info.holds_output else Totals(), self._failures)):
            if errors:
                raise LossError(errors[0])
            combined.merge(theirs)
        return combined


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else "\n" + "".join(traceback.format_exception(error))


def _sampler_gap(samples: Sequence[Sample], rows: TrainedRows, policy: PolicyOutput) -> Tensor | None:
    """Return the distance from the sampler's log-probs, at the tokens of those samples that have them."""
    pairs = [
        (ours, sample.rollout_logprobs[sample.trained])
        for sample, ours in zip(samples, policy.logprobs.detach().split(rows.pack.lengths), strict=True)
        if sample.rollout_logprobs is not None
    ]
    if not pairs:
        return None
    ours, theirs = map(torch.cat, zip(*pairs, strict=True))
    return (ours - rows.device.take(theirs)).abs()


def _evaluate(loss: LossBase, policy: PolicyOutput, loss_batch: LossBatch, totals: Totals) -> Tensor:
    output = evaluate(loss, policy, loss_batch)
    total = output.values.sum()
    for name, metric in output.metrics.items():
        if name in _WORKER_METRICS:
            raise InputError(f"The worker reports {name!r} itself. Give the metric another name.")
        totals.add(name, metric if isinstance(metric, Metric) else Metric(metric), loss_batch)
    totals.add_loss(total)
    return total
