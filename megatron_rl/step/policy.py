"""What a loss is given as `policy`: the whole micro-batch's outputs, the same on every TP and CP rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.kernels.divergence import bucket_logprobs, exact_divergence, top_ids
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.passes import jsd_terms
from megatron_rl.losses.base import PolicyOutput
from megatron_rl.model.head import TrainedRows
from megatron_rl.packing.plan import RankBatch
from megatron_rl.sample import TopK

# fp32 log-probs cannot show a smaller mass outside the top k, and a mass of 0 would make the reverse KL infinite.
_LEAST_TAIL = 1e-7


@dataclass(frozen=True)
class Lessons:
    """The teacher's outputs for a batch. Without a head, they are the samples' own `teacher_topk`.

    Attributes:
        head: Given the student's head, returns the teacher's, cut alike, over the vocabulary that the two share.
        hidden: For each place in the batch, the hidden states at its trained tokens.
    """

    batch: RankBatch
    head: Callable[[Head], Head] | None = None
    hidden: Mapping[int, Tensor] | None = None


class ShardedCritic(PolicyOutput):
    def __init__(self, rows: TrainedRows, head: Callable[[Tensor], Tensor]) -> None:
        self._values = rows.join(head(rows.hidden))

    @property
    def values(self) -> Tensor:
        return self._values


class ShardedPolicy(PolicyOutput):
    """Args:
    with_entropy: Whether `entropy` may be called. It is found with the log-probs, from the same logits.
    """

    def __init__(
        self, rows: TrainedRows, head: Head, lessons: Lessons | None = None, *, with_entropy: bool = False
    ) -> None:
        self._rows, self._head, self._lessons = rows, head, lessons
        targets = rows.device.take(rows.pack.targets)[:, None]
        if with_entropy:
            logprobs, entropy = head.scores(rows.hidden, targets)
            self._entropy = rows.join(entropy)
        else:
            logprobs = head.logprobs(rows.hidden, targets)
        self._logprobs = rows.join(logprobs.squeeze(1))

    @property
    def logprobs(self) -> Tensor:
        return self._logprobs

    def entropy(self) -> Tensor:
        return self._entropy

    def logprobs_at(self, ids: Tensor) -> Tensor:
        rows = self._rows
        if ids.ndim not in (1, 2) or len(ids) != rows.tokens or ids.is_floating_point():
            raise InputError(
                f"logprobs_at needs integer ids of shape [{rows.tokens}] or [{rows.tokens}, k], "
                f"not {ids.dtype} of shape {list(ids.shape)}."
            )
        ids = rows.device.take(ids).long()
        logprobs = self._head.logprobs(rows.hidden, rows.own(ids.view(rows.tokens, -1)))
        # Raising would need a host sync. A NaN factor reaches the gradient, so the step is skipped and reported.
        known = (ids >= 0) & (ids < self._head.vocab_size)
        return rows.join(logprobs).view(ids.shape) * (known / known)

    def divergence(self, *, beta: float, temperature: float = 1.0, top_k: int | None = None) -> Tensor:
        rows, lessons = self._rows, self._lessons
        if lessons is None:
            raise InputError("policy.divergence needs a teacher. Add 'teacher' to the loss's `requires`.")
        if not 0 <= beta <= 1 or not temperature > 0 or (top_k is not None and top_k < 1):
            raise InputError(f"policy.divergence got beta={beta}, temperature={temperature} and top_k={top_k}.")
        student = replace(self._head, temperature=temperature)
        if lessons.head is None or lessons.hidden is None:
            ids, taught = self._carried_top_k(lessons.batch, top_k, temperature)
        else:
            teacher = replace(lessons.head(self._head), temperature=temperature)
            student = replace(student, vocab_size=teacher.vocab_size)
            hidden = rows.own(torch.cat([lessons.hidden[at] for at in self._rows.members])).to(rows.hidden.dtype)
            if top_k is None:
                return rows.join(exact_divergence(student, rows.hidden, teacher, hidden, beta))
            with torch.no_grad():
                ids = top_ids(teacher, hidden, top_k)
                taught = bucket_logprobs(teacher, hidden, ids)
        outcomes = min(ids.shape[1] + 1, student.vocab_size)  # there is no rest if the ids are the whole vocabulary
        learned = bucket_logprobs(student, rows.hidden, ids)
        return rows.join(jsd_terms(learned[:, :outcomes], taught[:, :outcomes], beta)[0].sum(1))

    def _carried_top_k(self, batch: RankBatch, k: int | None, temperature: float) -> tuple[Tensor, Tensor]:
        ids, logprobs = [], []
        for at in self._rows.members:
            top, trained = cast(TopK, batch[at].teacher_topk), batch[at].trained
            top.check_serves(f"samples[{batch.places[at]}]", k, temperature)
            best = top.logprobs[trained].topk(cast(int, k))
            ids.append(top.ids[trained].gather(1, best.indices))
            logprobs.append(best.values.double())
        known = torch.cat(logprobs)
        rest = (1 - known.exp().sum(1, keepdim=True)).clamp(min=_LEAST_TAIL).log()
        return self._rows.own(torch.cat(ids)), self._rows.own(torch.cat([known, rest], 1).log_softmax(1).float())
