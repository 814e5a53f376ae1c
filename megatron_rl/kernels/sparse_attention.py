"""Choose keys for each query with an indexer, and attend to those alone.

A query gets the `count` keys with the highest scores among its ancestors and itself. Of equal scores the earlier key
wins, and the chosen keys are listed in order. So neither the choice nor the order of a sum depends on the pack.

Attention is in MLA's absorbed form: all heads share one key, a latent beside a rotated part, and the latent is also the
value. Memory grows with the tokens, and never with their square.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.packing.pack import Span

_SCORES = 2**25  # that one block of queries may have. They take 8 bytes each.
_QUERIES = 2048  # in one block, at most: a block also scores the keys that only its last query sees
_GATHERED = 2**24  # entries of chosen keys that the torch form holds at a time


class SparseKernels(NamedTuple):
    """None of them is differentiable. The torch forms below say what they compute."""

    priorities: Callable[[Tensor, Tensor, Tensor], Tensor]
    attend: Callable[[Tensor, Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    attend_gradient: Callable[..., tuple[Tensor, Tensor, Tensor]]


def choose_keys(
    query: Tensor, weights: Tensor, key: Tensor, spans: Sequence[Span], first: int, count: int, kernels: SparseKernels
) -> Tensor:
    """Return `[queries, count]` places in the pack, in int32. A query that sees fewer keys has -1 after them.

    Args:
        query: `[queries, heads, width]`, for the CP rank's tokens from `first` on.
        weights: `[queries, heads]` in fp32, for each head's share of a score.
        key: `[tokens, width]`, for the whole pack.
    """
    chosen = torch.full((len(query), count), -1, dtype=torch.int32, device=query.device)
    for span in spans:
        start, stop = max(span.queries.start - first, 0), min(span.queries.stop - first, len(query))
        if start >= stop:
            continue
        parts = (*span.prefixes, span.keys)
        places = torch.cat(
            [torch.arange(part.start, part.stop, dtype=torch.int32, device=key.device) for part in parts]
        )
        shift = len(places) + first - span.queries.stop  # from a query's row to its position in its sequence
        # The queries before this one choose all that they see.
        full = min(max(count - shift, start), stop)
        if start < full:
            seen = places[: full + shift]
            chosen[start:full, : len(seen)] = torch.where(seen <= seen[start + shift :, None], seen, -1)
        if full < stop:
            keys, step = key.index_select(0, places), max(1, min(_QUERIES, _SCORES // len(places)))
            for begin in range(full, stop, step):
                rows = slice(begin, min(begin + step, stop))
                priorities = kernels.priorities(query[rows], weights[rows], keys[: rows.stop + shift])
                chosen[rows] = places[priorities.topk(count, sorted=False).indices.sort().values]
    return chosen


def attend_to_chosen(
    query: Tensor, query_rotated: Tensor, key: Tensor, chosen: Tensor, scale: float, kernels: SparseKernels
) -> Tensor:
    """Return each head's mean of the latents, `[heads, queries, latent]`.

    Args:
        query: `[heads, queries, latent]`.
        query_rotated: `[heads, queries, rotated]`.
        key: `[tokens, latent + rotated]`, for the whole pack.
        chosen: As `choose_keys` returns it.
    """
    return _Attend.apply(query.contiguous(), query_rotated.contiguous(), key.contiguous(), chosen, scale, kernels)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, rotated: Tensor, key: Tensor, chosen: Tensor, scale: float, kernels: SparseKernels
    ) -> Tensor:
        output, log_sums = kernels.attend(query, rotated, key, chosen, scale)
        ctx.save_for_backward(output, log_sums, query, rotated, key, chosen)
        ctx.scale, ctx.kernels = scale, kernels
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *query_grads, key_grad = ctx.kernels.attend_gradient(grad.contiguous(), *ctx.saved_tensors, ctx.scale)
        return *query_grads, key_grad.to(grad.dtype), None, None, None


def priorities(query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
    """Return `[queries, keys]` integers, which order a query's keys by score and then by earliness, without ties.

    A score is the weighted sum, over the heads, of the ReLU of a product. The last query is at the last key, and the
    keys after a query get the lowest integer.
    """
    # In fp64 and rounded once, since the order of a product's sums depends on its shape.
    scores, keys = query.new_zeros((len(query), len(key)), dtype=torch.float64), key.double().T
    for head in range(query.shape[1]):
        scores.addcmul_((query[:, head].double() @ keys).relu_(), weights[:, head, None].double())
    bits, positions = scores.float().view(torch.int32).long(), torch.arange(len(key), device=key.device)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # as the floats are, with both zeros equal
    is_later = positions > positions[len(key) - len(query) :, None]
    return (ordered * 2**32 - positions).masked_fill_(is_later, torch.iinfo(torch.int64).min)


def _blocks(
    query: Tensor, rotated: Tensor, key: Tensor, chosen: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each block of queries, yield its rows, and in fp32 its queries, their keys and their logits."""
    step = max(1, _GATHERED // (chosen.shape[1] * key.shape[1]))
    for start in range(0, len(chosen), step):
        rows = slice(start, start + step)
        queries = torch.cat([query[:, rows], rotated[:, rows]], -1).transpose(0, 1).float()  # [rows, heads, width]
        keys = F.embedding(chosen[rows].clamp(min=0), key).float()  # [rows, count, width]
        yield rows, queries, keys, (queries @ keys.mT * scale).masked_fill_(chosen[rows, None] < 0, -torch.inf)


def attend(query: Tensor, rotated: Tensor, key: Tensor, chosen: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output, and the fp32 log-sum-exp of the logits, `[heads, queries]`."""
    output, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
    for rows, _, keys, logits in _blocks(query, rotated, key, chosen, scale):
        output[:, rows] = (logits.softmax(-1) @ keys[..., : query.shape[-1]]).transpose(0, 1)
        log_sums[:, rows] = logits.logsumexp(-1).T
    return output, log_sums


def attend_gradient(
    grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    rotated: Tensor,
    key: Tensor,
    chosen: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query's two parts, and in fp32 that of the key."""
    query_grad, rotated_grad, latent = torch.empty_like(query), torch.empty_like(rotated), query.shape[-1]
    key_grad = torch.zeros_like(key, dtype=torch.float32)
    for rows, queries, keys, logits in _blocks(query, rotated, key, chosen, scale):
        shares, slopes = (logits - log_sums.T[rows, :, None]).exp(), grad[:, rows].transpose(0, 1).float()
        mean = (slopes * output[:, rows].transpose(0, 1)).sum(-1, keepdim=True)
        logits_grad = shares * (slopes @ keys[..., :latent].mT - mean) * scale
        both = (logits_grad @ keys).transpose(0, 1)
        query_grad[:, rows], rotated_grad[:, rows] = both[..., :latent], both[..., latent:]
        keys_grad = logits_grad.mT @ queries
        keys_grad[..., :latent] += shares.mT @ slopes
        key_grad.index_add_(0, chosen[rows].clamp(min=0).flatten(), keys_grad.flatten(0, 1))
    return query_grad, rotated_grad, key_grad


TORCH_SPARSE = SparseKernels(priorities, attend, attend_gradient)


def cuda_sparse() -> SparseKernels:
    from megatron_rl.kernels.fused import sparse  # torch brings Triton only where it is built for CUDA

    return SparseKernels(sparse.priorities, sparse.attend, sparse.attend_gradient)
