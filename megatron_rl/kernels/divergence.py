"""The generalized Jensen-Shannon divergence between two output heads, from hidden states and in chunks.

Both heads must divide the vocabulary among the ranks in the same way. The teacher gets no gradient.
"""

import math
from typing import Any

import torch
from torch import Tensor

from megatron_rl.kernels.head import Head, HeadGradients, Logits, own_columns

# Stands for the logit of an outcome that cannot happen. Unlike -inf, it gives 0 and not NaN when multiplied by 0.
_NEVER = -1e30


def exact_divergence(student: Head, hidden: Tensor, teacher: Head, teacher_hidden: Tensor, beta: float) -> Tensor:
    """Return the divergence over the whole vocabulary, `[tokens]`. The gradient of `hidden` is this rank's share."""
    return _Divergence.apply(student, teacher, teacher_hidden, beta, *student.terms(hidden))


def bucket_logprobs(head: Head, hidden: Tensor, ids: Tensor) -> Tensor:
    """Return the log-probs of each row's `k` distinct ids, and then that of all other ids together: `[tokens, k + 1]`.

    The rest is summed directly. One less the sum of the others would lose it to rounding when it is small.
    """
    return _BucketLogits.apply(ids, head, *head.terms(hidden)).log_softmax(1)


@torch.no_grad()
def top_ids(head: Head, hidden: Tensor, k: int) -> Tensor:
    """Return each token's likeliest ids over all shards, `[tokens, min(k, vocabulary)]`."""
    scores = hidden.new_full((len(hidden), k), -math.inf, dtype=torch.float32)
    ids = torch.zeros_like(scores, dtype=torch.long)
    own = min(k, head.real_rows)
    for rows, logits in Logits(head, head.terms(hidden)).forward():
        scores[rows, :own], ids[rows, :own] = logits.topk(own)
    scores, ids = (head.gather(tensor).transpose(0, 1).flatten(1) for tensor in (scores, ids + head.first_id))
    return ids.gather(1, scores.topk(min(k, head.vocab_size)).indices)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Head, teacher: Head, teacher_hidden: Tensor, beta: float, *terms: Tensor) -> Tensor:
        norms, sums = (teacher_hidden.new_zeros((2, len(teacher_hidden)), dtype=torch.float32) for _ in range(2))
        ctx.student, ctx.teacher = Logits(student, terms), Logits(teacher, teacher.terms(teacher_hidden))
        ctx.beta = beta
        for (rows, ours), (_, theirs) in zip(ctx.student.forward(), ctx.teacher.forward(), strict=True):
            norms[:, rows] = student.gather(torch.stack([student.log_norm(ours), teacher.log_norm(theirs)])).logsumexp(
                0
            )
            if student.real_rows:
                sums[:, rows] = student.kernels.head.divergence_sums(ours, theirs, norms[:, rows], beta)
        divergence, slope_sum = student.gather(sums).sum(0)
        ctx.save_for_backward(norms, slope_sum)
        return divergence.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        norms, slope_sum = ctx.saved_tensors
        head: Head = ctx.student.head
        gradients, grad = HeadGradients(ctx.student), grad / head.temperature
        pairs = zip(ctx.student.backward(), ctx.teacher.backward(), strict=True)
        for (rows, ours), (_, theirs) in pairs if head.real_rows else ():
            head.kernels.head.divergence_gradient(ours, theirs, norms[:, rows], ctx.beta, slope_sum[rows], grad[rows])
            gradients.add(rows, ours)
        return None, None, None, None, *gradients.result()


def _strike_out(logits: Tensor, columns: Tensor, mine: Tensor) -> Tensor:
    """Doing so twice, as happens to the chunk that is kept, does no harm."""
    return logits.scatter_add_(1, columns, mine * _NEVER)


class _BucketLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, head: Head, *terms: Tensor) -> Tensor:
        columns, mine = own_columns(head, ids)
        found = ids.new_zeros((len(ids), ids.shape[1] + 1), dtype=torch.float32)
        found[:, -1] = _NEVER
        ctx.logits = Logits(head, terms)
        for rows, logits in ctx.logits.forward() if head.real_rows else ():
            found[rows, :-1] = logits.gather(1, columns[rows]) * mine[rows]
            found[rows, -1] = head.log_norm(_strike_out(logits, columns[rows], mine[rows]))
        found = head.gather(found)
        rest = found[..., -1].logsumexp(0)
        ctx.save_for_backward(ids, rest)
        return torch.cat([found[..., :-1].sum(0), rest[:, None]], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, rest = ctx.saved_tensors
        head: Head = ctx.logits.head
        columns, mine = own_columns(head, ids)
        gradients, grad = HeadGradients(ctx.logits), grad / head.temperature
        for rows, logits in ctx.logits.backward() if head.real_rows else ():
            head.kernels.head.softmax_gradient(
                _strike_out(logits, columns[rows], mine[rows]), rest[rows], grad[rows, -1], None
            )
            gradients.add(rows, logits.scatter_add_(1, columns[rows], grad[rows, :-1] * mine[rows]))
        return None, None, *gradients.result()
