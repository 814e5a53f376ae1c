"""A loss's gradient in one process: transformers, dense logits, and all samples in one batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.losses import LossBase, LossBatch, PolicyOutput
from megatron_rl.losses.base import evaluate, parameters_of
from megatron_rl.losses.parameters import never_trained
from megatron_rl.losses.prepare import changed
from megatron_rl.sample import Sample


def outputs(model: Any, sample: Sample, prompt: Tensor | None = None) -> Tensor:
    """Return the logits, or the values, that precede each response token."""
    prompt = sample.prompt if prompt is None else prompt
    return model(torch.cat([prompt, sample.response])[None]).logits[0, len(prompt) - 1 : -1]


class DenseCritic(PolicyOutput):
    def __init__(self, scores: Tensor) -> None:
        self._scores = scores

    @property
    def values(self) -> Tensor:
        return self._scores[:, 0]


class DensePolicy(PolicyOutput):
    def __init__(self, logits: Tensor, targets: Tensor, teacher_logits: Tensor | None) -> None:
        self._logits, self._targets, self._teacher_logits = logits, targets, teacher_logits

    @property
    def logprobs(self) -> Tensor:
        return self.logprobs_at(self._targets)

    def entropy(self) -> Tensor:
        return torch.distributions.Categorical(logits=self._logits).entropy()

    def logprobs_at(self, ids: Tensor) -> Tensor:
        return self._logits.log_softmax(1).gather(1, ids.view(len(ids), -1).long()).view(ids.shape)

    def divergence(self, *, beta: float, temperature: float = 1.0, top_k: int | None = None) -> Tensor:
        if self._teacher_logits is None:
            raise InputError("policy.divergence needs a teacher. Add 'teacher' to the loss's `requires`.")
        student, teacher = (
            (logits.double() / temperature).softmax(1) for logits in (self._logits, self._teacher_logits)
        )
        if top_k is not None and top_k < teacher.shape[1]:
            ids = teacher.topk(top_k).indices
            kept = [probabilities.gather(1, ids) for probabilities in (student, teacher)]
            student, teacher = (torch.cat([part, 1 - part.sum(1, keepdim=True)], 1) for part in kept)
        if beta in (0, 1):
            return (_kl(student, teacher) if beta else _kl(teacher, student)).float()
        mixture = beta * teacher + (1 - beta) * student
        return (beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)).float()


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p * (p / q).log()).sum(1)


def _prepared(model: Any, loss: LossBase, samples: Sequence[Sample]) -> list[Sample]:
    with torch.no_grad():
        scores = [outputs(model, sample) for sample in samples]
    if loss.head == "value":
        columns = [[own[:, 0] for own in scores]]
    else:
        policies = [torch.distributions.Categorical(logits=own) for own in scores]
        columns = [[one.log_prob(sample.response) for one, sample in zip(policies, samples, strict=True)]]
        columns.append([one.entropy() for one in policies])
    masked = [[own * sample.trained for own, sample in zip(column, samples, strict=True)] for column in columns]
    return list(map(changed, samples, loss._changes(samples, *masked)))


def gradient(model: Any, teacher: Any, loss: LossBase, samples: Sequence[Sample], *, skip: bool) -> dict[str, Tensor]:
    """Return the gradient of the model's parameters and the loss's own, by name.

    With `skip`, leave out the samples that the loss says add none, as a worker does.
    """
    if loss._prepares:
        samples, skip = _prepared(model, loss, samples), False
    own = {name: one.tensor for name, one in parameters_of(loss).items()}
    indices = [i for i, s in enumerate(samples) if s.trained.any() and not (skip and loss.adds_no_gradient(s))]
    names, parameters = zip(*model.named_parameters(), *own.items(), strict=True)
    if not indices:
        return {name: torch.zeros_like(parameter) for name, parameter in zip(names, parameters, strict=True)}
    kept, tokens = [samples[index] for index in indices], sum(int(sample.trained.sum()) for sample in samples)
    scores, taught = torch.cat([outputs(model, sample)[sample.trained] for sample in kept]), None
    if "teacher" in loss.requires:
        taught = torch.cat(
            [outputs(teacher, sample, sample.teacher_prompt)[sample.trained] for sample in kept]
        ).detach()
    targets = torch.cat([sample.response[sample.trained] for sample in kept])
    policy = DenseCritic(scores) if loss.head == "value" else DensePolicy(scores, targets, taught)
    batch = LossBatch(
        kept,
        indices=indices,
        device=scores.device,
        logprobs=lambda: policy.logprobs,
        whole_groups=loss.whole_groups,
        samples_per_token=len(samples) / tokens,
    )
    total = evaluate(loss, policy, batch).values.sum() / (tokens if loss.reduction == "token_mean" else len(samples))
    found = dict(zip(names, torch.autograd.grad(total, parameters, allow_unused=True), strict=True))
    if unused := next((name for name in found if found[name] is None), None):
        raise InputError(never_trained(unused) if unused in own else "its values do not depend on the policy.")
    return found


def largest_error(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> tuple[float, str]:
    """Return the largest relative error of any tensor, and that tensor's name.

    Each is judged by its own size, unless that is so small a part of the whole that it is rounding error.
    """
    floor = 1e-3 * math.hypot(*(float(tensor.norm()) for tensor in wanted.values())) or 1e-30
    return max(
        (float((found[name] - tensor).norm().nan_to_num(math.inf)) / max(float(tensor.norm()), floor), name)
        for name, tensor in wanted.items()
    )
