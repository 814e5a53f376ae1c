"""The softmax over the experts, and the log of its denominator over the vocabulary.

TP may cut the vocabulary anywhere, so that sum is one of integers, which is the same in any order.
"""

import math

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.exact.ordered.tiles import LOG2_E, UNFUSED, row_sums, whole_rows

_ONE = tl.constexpr(2.0**41)  # what the largest logit counts for, so that int64 holds the sum of 4 million columns
_BLOCK = 4096


@triton.jit(do_not_specialize=["rows"])
def _softmax(
    scores: tl.tensor,
    output: tl.tensor,
    stride: int,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.where(column < WIDTH, tl.load(scores + row * stride + column, inside, 0), -math.inf)
    powers = tl.exp2((values - tl.max(values, 1, keep_dims=True)) * LOG2_E)
    tl.store(output + row * WIDTH + column, tl.div_rn(powers, row_sums(powers)), inside)


@triton.jit(do_not_specialize=["top"])
def _masses(
    logits: tl.tensor, top: tl.tensor, output: tl.tensor, stride: int, columns: int, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + column, column < columns, -math.inf)
    powers = tl.exp2((values - tl.load(top + row)) * LOG2_E)
    tl.store(output + row * tl.num_programs(1) + tl.program_id(1), tl.sum((powers * _ONE).to(tl.int64), 0))


def softmax(scores: Tensor) -> Tensor:
    assert scores.stride(1) == 1
    output, (grid, sizes) = scores.new_empty(scores.shape), whole_rows(*scores.shape)
    _softmax[grid](scores, output, scores.stride(0), **sizes)
    return output


def log_norm(logits: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
    rows, columns = logits.shape
    assert logits.stride(1) == 1 or columns <= 1
    is_shared = group is not None and group.size() > 1 and rows > 0
    top = logits.amax(1) if columns else logits.new_full((rows,), -torch.inf)
    if is_shared:
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
    masses = logits.new_empty((rows, triton.cdiv(columns, _BLOCK)), dtype=torch.int64)
    _masses[tuple(masses.shape)](logits, top, masses, logits.stride(0), columns, _BLOCK, num_warps=8, **UNFUSED)
    mass = masses.sum(1)
    if is_shared:
        dist.all_reduce(mass, dist.ReduceOp.SUM, group)
    # Releases of CUDA may differ in the last bit of a logarithm. In float64 that is 29 bits below what is kept.
    return top, (mass.double() * (1 / _ONE.value)).log().float()
