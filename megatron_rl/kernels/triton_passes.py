"""`passes.py` in Triton: each pass reads a chunk of logits once, and needs no scratch memory.

A kernel is compiled once for a vocabulary. The number of rows only sets the grid, and what belongs to each row is
stacked in a new tensor, since Triton would compile again for a slice whose address is aligned in another way.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.passes import Passes

_BLOCK, _WARPS = 4096, 8
# Read past the end of a row. Its exponential is 0, and unlike -inf it gives 0 when multiplied by that.
_ABSENT = tl.constexpr(-1e38)


@triton.jit
def _moments(logits: tl.tensor, found: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((), _ABSENT, tl.float32)
    mass = tl.full((), 0, tl.float32)
    weighted = tl.full((), 0, tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = tl.load(logits + row * COLUMNS + columns, columns < COLUMNS, _ABSENT)
        new_top = tl.maximum(top, tl.max(block, 0))
        shift, shifted = top - new_top, block - new_top
        powers = tl.exp(shifted)
        mass *= tl.exp(shift)
        weighted = weighted * tl.exp(shift) + shift * mass + tl.sum(powers * shifted, 0)
        mass += tl.sum(powers, 0)
        top = new_top
    tl.store(found + 3 * row, top)
    tl.store(found + 3 * row + 1, mass)
    tl.store(found + 3 * row + 2, weighted)


@triton.jit
def _softmax_gradient(logits: tl.tensor, per_row: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    norm, factor, slope = tl.load(per_row + 3 * row), tl.load(per_row + 3 * row + 1), tl.load(per_row + 3 * row + 2)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = logits + row * COLUMNS + columns, columns < COLUMNS
    logprobs = tl.load(places, inside, _ABSENT) - norm
    tl.store(places, tl.exp(logprobs) * (factor + slope * logprobs), inside)


@triton.jit
def _jsd_terms(
    student: tl.tensor, teacher: tl.tensor, beta: float, log_beta: float, log_rest: float, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    gap = teacher - student
    if KIND == "forward":
        slope = -tl.exp(teacher)
        terms = -slope * gap
    elif KIND == "reverse":
        terms = -tl.exp(student) * gap
        slope = terms
    else:
        taught = gap + log_beta
        mixture = tl.maximum(taught, log_rest) + tl.log(1 + tl.exp(-tl.abs(taught - log_rest)))
        slope = -tl.exp(student + log_rest) * mixture
        terms = slope + beta * tl.exp(teacher) * (gap - mixture)
    return terms, slope


@triton.jit
def _divergence_sums(
    student: tl.tensor,
    teacher: tl.tensor,
    norms: tl.tensor,
    found: tl.tensor,
    beta: float,
    log_beta: float,
    log_rest: float,
    KIND: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    our_norm, their_norm = tl.load(norms + 2 * row), tl.load(norms + 2 * row + 1)
    term_sums = tl.full((BLOCK,), 0, tl.float32)
    slope_sums = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        ours = tl.load(student + row * COLUMNS + columns, columns < COLUMNS, _ABSENT) - our_norm
        theirs = tl.load(teacher + row * COLUMNS + columns, columns < COLUMNS, _ABSENT) - their_norm
        terms, slope = _jsd_terms(ours, theirs, beta, log_beta, log_rest, KIND)
        term_sums += terms
        slope_sums += slope
    tl.store(found + 2 * row, tl.sum(term_sums, 0))
    tl.store(found + 2 * row + 1, tl.sum(slope_sums, 0))


@triton.jit
def _divergence_gradient(
    student: tl.tensor,
    teacher: tl.tensor,
    per_row: tl.tensor,
    beta: float,
    log_beta: float,
    log_rest: float,
    KIND: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    our_norm, their_norm = tl.load(per_row + 4 * row), tl.load(per_row + 4 * row + 1)
    slope_sum, factor = tl.load(per_row + 4 * row + 2), tl.load(per_row + 4 * row + 3)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row * COLUMNS + columns, columns < COLUMNS
    ours = tl.load(student + places, inside, _ABSENT) - our_norm
    theirs = tl.load(teacher + places, inside, _ABSENT) - their_norm
    _, slope = _jsd_terms(ours, theirs, beta, log_beta, log_rest, KIND)
    tl.store(student + places, (slope - tl.exp(ours) * slope_sum) * factor, inside)


def _launch(kernel: triton.JITFunction, logits: Tensor, *others: object, whole_rows: bool) -> None:
    assert logits.is_contiguous()
    rows, columns = logits.shape
    grid = (rows,) if whole_rows else (rows, triton.cdiv(columns, _BLOCK))
    kernel[grid](logits, *others, COLUMNS=columns, BLOCK=_BLOCK, num_warps=_WARPS)


def _mixture(beta: float) -> tuple[float, float, float, str]:
    if beta in (0, 1):
        return 0.0, 0.0, 0.0, "reverse" if beta else "forward"
    return float(beta), math.log(beta), math.log1p(-beta), "mixed"


def moments(logits: Tensor, entropy: bool) -> Tensor:
    """The entropy's sum costs no further read, so it is always there."""
    found = logits.new_empty((len(logits), 3))
    _launch(_moments, logits, found, whole_rows=True)
    return found.T


def softmax_gradient(logits: Tensor, norm: Tensor, factor: Tensor, slope: Tensor | None) -> None:
    per_row = torch.stack([norm, factor, torch.zeros_like(norm) if slope is None else slope], 1)
    _launch(_softmax_gradient, logits, per_row, whole_rows=False)


def divergence_sums(student: Tensor, teacher: Tensor, norms: Tensor, beta: float) -> Tensor:
    found = student.new_empty((len(student), 2))
    _launch(_divergence_sums, student, teacher, torch.stack([*norms], 1), found, *_mixture(beta), whole_rows=True)
    return found.T


def divergence_gradient(
    student: Tensor, teacher: Tensor, norms: Tensor, beta: float, slope_sum: Tensor, factor: Tensor
) -> None:
    per_row = torch.stack([*norms, slope_sum, factor], 1)
    _launch(_divergence_gradient, student, teacher, per_row, *_mixture(beta), whole_rows=False)


TRITON_PASSES = Passes(moments, softmax_gradient, divergence_sums, divergence_gradient)
