"""The sums over a token's copies, and the experts' weight gradients. Neither uses atomics, so both can be repeated."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.layer_passes import Copies

_SUM_TILE, _SUM_COLUMNS = 2048, 1024
# Three stages of two such operands take 96 KiB of shared memory, which every GPU since Ampere has.
_SIDE, _DEPTH_BYTES, _STAGES = 128, 128, 3


@triton.jit(do_not_specialize=["rows"])
def _sum_copies(
    values: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    earlier: tl.tensor,
    output: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.load(edges + row, row < rows, 0)
    count = tl.load(edges + row + 1, row < rows, 0) - first
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(tl.max(count, 0).to(tl.int32)):
        copy = tl.load(order + first + turn, turn < count, 0)[:, None]
        sums += tl.load(values + copy * WIDTH + column, (turn < count)[:, None] & (column < WIDTH), 0).to(tl.float32)
    places, inside = row[:, None] * WIDTH + column, (row < rows)[:, None] & (column < WIDTH)
    if earlier is not None:
        inside &= (count > 0)[:, None]
        sums += tl.load(earlier + places, inside, 0)
    tl.store(output + places, sums, inside)


@triton.jit
def _add_expert_gradients(
    total: tl.tensor,
    grad: tl.tensor,
    tokens: tl.tensor,
    ends: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    outputs = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    inputs = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[None, :]
    first, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    sums = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(first, end, DEPTH):
        row = start + tl.arange(0, DEPTH)[:, None].to(tl.int64)
        slopes = tl.load(grad + row * OUTPUTS + outputs[None, :], (row < end) & (outputs < OUTPUTS)[None, :], 0)
        values = tl.load(tokens + row * INPUTS + inputs, (row < end) & (inputs < INPUTS), 0)
        sums = tl.dot(tl.trans(slopes), values, sums, input_precision="ieee")  # the default rounds fp32 to TF32
    places = total + (expert.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs
    inside = (outputs < OUTPUTS)[:, None] & (inputs < INPUTS)
    tl.store(places, tl.load(places, inside, 0) + sums, inside)


def sum_copies(values: Tensor, copies: Copies, total: Tensor | None) -> Tensor:
    assert values.is_contiguous()
    rows, width = len(copies.edges) - 1, values.shape[1]
    output = values.new_empty((rows, width)) if total is None else total
    columns = min(_SUM_COLUMNS, triton.next_power_of_2(width))
    grid = triton.cdiv(rows, _SUM_TILE // columns), triton.cdiv(width, columns)
    _sum_copies[grid](values, copies.order, copies.edges, total, output, rows, width, _SUM_TILE // columns, columns)
    return output


def add_expert_gradients(total: Tensor, grad: Tensor, tokens: Tensor, ends: Tensor) -> None:
    assert all(tensor.is_contiguous() for tensor in (total, grad, tokens, ends))
    experts, outputs, inputs = total.shape
    grid = triton.cdiv(inputs, _SIDE), triton.cdiv(outputs, _SIDE), experts
    _add_expert_gradients[grid](
        total,
        grad,
        tokens,
        ends,
        outputs,
        inputs,
        _SIDE,
        _DEPTH_BYTES // grad.itemsize,
        num_warps=8,
        num_stages=_STAGES,
    )
