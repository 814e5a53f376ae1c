"""The norm, RoPE, SwiGLU and the sum of a token's experts. Each is one kernel, which computes in fp32."""

import math

import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.exact.ordered.tiles import LOG2_E, row_sums, whole_rows

_MOST_COLUMNS = 256  # of a kernel that need not hold whole rows


@triton.jit(do_not_specialize=["rows", "heads"])
def _norm(
    source: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: float,
    heads: int,
    token_stride: int,
    head_stride: int,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(source + row // heads * token_stride + row % heads * head_stride + column, inside, 0)
    values = values.to(tl.float32)
    values *= tl.div_rn(1.0, tl.sqrt_rn(row_sums(values * values) * (1 / WIDTH) + eps))
    tl.store(output + row * WIDTH + column, values * tl.load(weight + column, column < WIDTH, 0).to(tl.float32), inside)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    source: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    token_stride: int,
    head_stride: int,
    rows: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`WIDTH` is half a head."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside, angles = (row < rows) & (column < WIDTH), row // HEADS * WIDTH + column
    source += row // HEADS * token_stride + row % HEADS * head_stride + column
    first, second = tl.load(source, inside, 0).to(tl.float32), tl.load(source + WIDTH, inside, 0).to(tl.float32)
    cosine, sine = tl.load(cos + angles, inside, 0), tl.load(sin + angles, inside, 0)
    output += row * (2 * WIDTH) + column
    tl.store(output, first * cosine - second * sine, inside)
    tl.store(output + WIDTH, second * cosine + first * sine, inside)


@triton.jit(do_not_specialize=["factors", "rows"])
def _swiglu_rows(
    both: tl.tensor,
    factors: tl.tensor,
    output: tl.tensor,
    stride: int,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places, inside = both + row * stride + column, (row < rows) & (column < WIDTH)
    gate, up = tl.load(places, inside, 0).to(tl.float32), tl.load(places + WIDTH, inside, 0).to(tl.float32)
    hidden = tl.div_rn(gate, 1 + tl.exp2(gate * -LOG2_E)) * up
    if factors is not None:
        hidden *= tl.load(factors + row, row < rows, 0)
    tl.store(output + row * WIDTH + column, hidden, inside)


@triton.jit(do_not_specialize=["places", "rows"])
def _sum_rows(
    values: tl.tensor,
    places: tl.tensor,
    output: tl.tensor,
    stride: int,
    rows: int,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, sums = (row < rows) & (column < WIDTH), tl.zeros((ROWS, COLUMNS), tl.float32)
    for term in range(TERMS):
        place = tl.load(places + row * TERMS + term, row < rows, 0)
        sums += tl.load(values + place * stride + column, inside, 0).to(tl.float32)
    tl.store(output + row * WIDTH + column, sums, inside)


def _parts_of_rows(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    (programs,), sizes = whole_rows(rows, min(width, _MOST_COLUMNS))
    return (programs, triton.cdiv(width, sizes["COLUMNS"])), sizes | {"WIDTH": width}


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    assert x.stride(-1) == weight.stride(0) == 1
    heads, output = x[:, None] if x.ndim == 2 else x.flatten(0, -3), x.new_empty(x.shape)
    grid, sizes = whole_rows(math.prod(x.shape[:-1]), x.shape[-1])
    _norm[grid](heads, weight, output, float(eps), heads.shape[1], *heads.stride()[:2], **sizes)
    return output


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (tokens, count, width), output = heads.shape, heads.new_empty(heads.shape)
    assert heads.stride(2) == 1
    assert cos.shape == sin.shape == (tokens, width // 2)
    grid, sizes = whole_rows(tokens * count, width // 2)
    _rotate[grid](heads, cos.contiguous(), sin.contiguous(), output, *heads.stride()[:2], HEADS=count, **sizes)
    return output


def swiglu(both: Tensor, factors: Tensor | None) -> Tensor:
    assert both.stride(1) == 1
    output = both.new_empty((len(both), both.shape[1] // 2))
    grid, sizes = _parts_of_rows(*output.shape)
    _swiglu_rows[grid](both, None if factors is None else factors.contiguous(), output, both.stride(0), **sizes)
    return output


def sum_rows(values: Tensor, places: Tensor) -> Tensor:
    assert values.stride(1) == 1
    output = values.new_empty((len(places), values.shape[1]))
    grid, sizes = _parts_of_rows(*output.shape)
    _sum_rows[grid](values, places.contiguous(), output, values.stride(0), TERMS=places.shape[1], **sizes)
    return output
