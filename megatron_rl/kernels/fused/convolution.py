"""`kernels/convolution.py`'s passes in Triton. The weights' gradients are added up without atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.convolution import ConvolutionPasses

_ROWS, _COLUMNS = 32, 64


@triton.jit
def _earlier(
    rows: tl.tensor, reach: tl.tensor, row: tl.tensor, column: tl.tensor, distance: int, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(rows + (row - distance) * WIDTH + column, (reach >= distance) & (column < WIDTH), 0).to(tl.float32)


@triton.jit
def _tap(weight: tl.tensor, column: tl.tensor, distance: int, WIDTH: tl.constexpr, TAPS: tl.constexpr) -> tl.tensor:
    return tl.load(weight + column * TAPS + (TAPS - 1 - distance), column < WIDTH, 0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _convolve(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    reaches: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    partial_sums: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Given `grad`, the output is the gradient before the SiLU, and each program adds up its share of the weights'."""
    block = tl.program_id(0).to(tl.int64)
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    reach, inside = tl.load(reaches + row, row < count, -1), (row < count) & (column < WIDTH)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for distance in tl.static_range(TAPS):
        sums += _earlier(rows, reach, row, column, distance, WIDTH) * _tap(weight, column, distance, WIDTH, TAPS)
    if bias is not None:
        sums += tl.load(bias + column, column < WIDTH, 0).to(tl.float32)
    opening = 1 / (1 + tl.exp(-sums))
    if grad is None:
        tl.store(output + row * WIDTH + column, sums * opening, inside)
    else:
        slopes = tl.load(grad + row * WIDTH + column, inside, 0).to(tl.float32) * opening * (1 + sums * (1 - opening))
        tl.store(output + row * WIDTH + column, slopes, inside)
        places = partial_sums + block * ((TAPS + 1) * WIDTH) + column
        for distance in tl.static_range(TAPS):
            share = tl.sum(slopes * _earlier(rows, reach, row, column, distance, WIDTH), 0)
            tl.store(places + (TAPS - 1 - distance) * WIDTH, share[None, :], column < WIDTH)
        tl.store(places + TAPS * WIDTH, tl.sum(slopes, 0)[None, :], column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _rows_gradient(
    slopes: tl.tensor,
    weight: tl.tensor,
    reaches: tl.tensor,
    output: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for distance in tl.static_range(TAPS):
        later = row + distance
        reading = (tl.load(reaches + later, later < count, -1) >= distance) & (column < WIDTH)
        slope = tl.load(slopes + later * WIDTH + column, reading, 0).to(tl.float32)
        sums += slope * _tap(weight, column, distance, WIDTH, TAPS)
    tl.store(output + row * WIDTH + column, sums, (row < count) & (column < WIDTH))


def _launch_sizes(rows: Tensor, weight: Tensor) -> tuple[tuple[int, int], tuple[int, ...]]:
    assert rows.is_contiguous()
    assert weight.is_contiguous()
    grid = triton.cdiv(len(rows), _ROWS), triton.cdiv(len(weight), _COLUMNS)
    return grid, (len(rows), *weight.shape, _ROWS, _COLUMNS)


def convolve(rows: Tensor, weight: Tensor, bias: Tensor | None, reach: Tensor) -> Tensor:
    (grid, sizes), output = _launch_sizes(rows, weight), torch.empty_like(rows)
    _convolve[grid](rows, weight, bias, reach, None, output, None, *sizes)
    return output


def convolve_gradient(
    grad: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, reach: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (grid, sizes), (width, taps) = _launch_sizes(rows, weight), weight.shape
    slopes, partial_sums = torch.empty_like(rows), rows.new_empty((grid[0], taps + 1, width), dtype=torch.float32)
    _convolve[grid](rows, weight, bias, reach, grad, slopes, partial_sums, *sizes)
    sums, rows_grad = partial_sums.sum(0), torch.empty_like(rows)
    _rows_gradient[grid](slopes, weight, reach, rows_grad, *sizes)
    return rows_grad, sums[:taps].T, sums[taps]


TRITON_CONVOLUTION = ConvolutionPasses(convolve, convolve_gradient)
