"""SwiGLU with the router's weights. In the backward pass a program takes whole rows, to sum each weight's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE, _MOST_COLUMNS = 2048, 256  # experts are often no wider than a few times that


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    both: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places, inside = both + row * (2 * WIDTH) + column, (row < rows) & (column < WIDTH)
    gate, up = tl.load(places, inside, 0).to(tl.float32), tl.load(places + WIDTH, inside, 0).to(tl.float32)
    hidden = gate / (1 + tl.exp(-gate)) * up
    if weights is not None:
        hidden *= tl.load(weights + row, row < rows, 0)
    tl.store(output + row * WIDTH + column, hidden, inside)


@triton.jit(do_not_specialize=["rows"])
def _swiglu_gradient(
    grad: tl.tensor,
    both: tl.tensor,
    weights: tl.tensor,
    weights_grad: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if weights is not None:
        factor, sums = tl.load(weights + row, row < rows, 0), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        places, inside = both + row * (2 * WIDTH) + column, (row < rows) & (column < WIDTH)
        gate, up = tl.load(places, inside, 0).to(tl.float32), tl.load(places + WIDTH, inside, 0).to(tl.float32)
        slopes = tl.load(grad + row * WIDTH + column, inside, 0).to(tl.float32)
        opening = 1 / (1 + tl.exp(-gate))
        if weights is not None:
            sums += slopes * gate * opening * up
            slopes *= factor
        tl.store(places, slopes * up * opening * (1 + gate * (1 - opening)), inside)
        tl.store(places + WIDTH, slopes * gate * opening, inside)
    if weights is not None:
        tl.store(weights_grad + row, tl.sum(sums, 1)[:, None], row < rows)


def _sizes(both: Tensor) -> dict[str, int]:
    assert both.is_contiguous()
    columns = min(_MOST_COLUMNS, triton.next_power_of_2(width := both.shape[1] // 2))
    return {"rows": len(both), "WIDTH": width, "ROWS": _TILE // columns, "COLUMNS": columns}


def swiglu(both: Tensor, weights: Tensor | None) -> Tensor:
    sizes = _sizes(both)
    output = both.new_empty((len(both), sizes["WIDTH"]))
    grid = triton.cdiv(len(both), sizes["ROWS"]), triton.cdiv(sizes["WIDTH"], sizes["COLUMNS"])
    _swiglu[grid](both, weights, output, **sizes)
    return output


def swiglu_gradient(grad: Tensor, both: Tensor, weights: Tensor | None) -> Tensor | None:
    sizes, weights_grad = _sizes(both), None if weights is None else torch.empty_like(weights)
    _swiglu_gradient[(triton.cdiv(len(both), sizes["ROWS"]),)](grad, both, weights, weights_grad, **sizes)
    return weights_grad
