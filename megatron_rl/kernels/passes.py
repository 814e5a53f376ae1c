"""The head's row-wise passes over a chunk of logits, in plain torch. `triton_passes.py` computes the same on CUDA.

Logits are contiguous fp32 `[rows, columns]` with at least one column. The other tensors are fp32, one entry a row.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK_LOGITS = 1 << 18


def jsd_terms(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """From log-probs, return each outcome's term of the divergence, and its derivative by the student's log-prob.

    For `beta=1` the derivative leaves out the student's probability, which cancels in the softmax.
    """
    gap = teacher - student
    if beta == 0:
        weight = teacher.exp()
        return weight * gap, -weight
    if beta == 1:
        terms = -student.exp() * gap
        return terms, terms
    mixture = torch.logaddexp(gap + math.log(beta), gap.new_full((), math.log1p(-beta)))  # log(M / S)
    own = (beta - 1) * student.exp() * mixture
    return own + beta * teacher.exp() * (gap - mixture), own


def _blocks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut all alike into a few rows, so that the scratch copies stay small beside the chunk."""
    rows = max(1, _BLOCK_LOGITS // logits.shape[1])
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)


def moments(logits: Tensor, entropy: bool) -> Tensor:
    """With z a row less its largest entry, return that entry, sum(exp z) and, if asked, sum(z exp z): `[3, rows]`."""
    found = logits.new_zeros((3, len(logits)))
    for block, top, mass, weighted in _blocks(logits, *found):
        shifted = block - torch.amax(block, 1, out=top)[:, None]
        powers = shifted.exp() if entropy else shifted.exp_()
        torch.sum(powers, 1, out=mass)
        if entropy:
            torch.sum(powers.mul_(shifted), 1, out=weighted)
    return found


def softmax_gradient(logits: Tensor, norm: Tensor, factor: Tensor, slope: Tensor | None) -> None:
    """Overwrite the logits with `p * (factor + slope * log p)`, where `log p = logits - norm`."""
    per_row = (values[:, None] for values in (norm, factor, *(() if slope is None else (slope,))))
    for block, shift, scale, *rise in _blocks(logits, *per_row):
        block.sub_(shift)
        scale = (block * rise[0]).add_(scale) if rise else scale
        block.exp_().mul_(scale)


def divergence_sums(student: Tensor, teacher: Tensor, norms: Tensor, beta: float) -> Tensor:
    """Return each row's sums of the two `jsd_terms`, `[2, rows]`. `norms` turns both into log-probs, `[2, rows]`."""
    found = torch.empty_like(norms)
    for ours, theirs, our_norm, their_norm, *sums in _blocks(student, teacher, *norms[..., None], *found):
        for terms, total in zip(jsd_terms(ours - our_norm, theirs - their_norm, beta), sums, strict=True):
            torch.sum(terms, 1, out=total)
    return found


def divergence_gradient(
    student: Tensor, teacher: Tensor, norms: Tensor, beta: float, slope_sum: Tensor, factor: Tensor
) -> None:
    """Overwrite the student's logits with `factor` times the divergence's gradient. `slope_sum` is over all shards."""
    per_row = (values[:, None] for values in (*norms, slope_sum, factor))
    for ours, theirs, our_norm, their_norm, total, scale in _blocks(student, teacher, *per_row):
        _, slope = jsd_terms(ours.sub_(our_norm), theirs - their_norm, beta)
        torch.mul(slope.sub_(ours.exp_().mul_(total)), scale, out=ours)  # through the softmax


class Passes(NamedTuple):
    moments: Callable[[Tensor, bool], Tensor]
    softmax_gradient: Callable[[Tensor, Tensor, Tensor, Tensor | None], None]
    divergence_sums: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    divergence_gradient: Callable[[Tensor, Tensor, Tensor, float, Tensor, Tensor], None]


TORCH_PASSES = Passes(moments, softmax_gradient, divergence_sums, divergence_gradient)
