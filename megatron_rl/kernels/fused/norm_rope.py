"""The norm and RoPE, over a tile of whole rows. A pointer that is None switches its part off at compile time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.layer_passes import Norm, Rope

_TILE = 2048  # entries, unless one row has more
_TILES_PER_SUM = 16  # a program adds up the weight's gradient over this many, and torch then adds up the programs'


@triton.jit
def _starts(row: tl.tensor, SHAPE: tl.constexpr, STRIDES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's token, and where the row starts in the strided tensor."""
    token, group, head = row // (SHAPE[0] * SHAPE[1]), row // SHAPE[1] % SHAPE[0], row % SHAPE[1]
    return token, token * STRIDES[0] + group * STRIDES[1] + head * STRIDES[2]


@triton.jit
def _rotation(
    cos: tl.tensor, sin: tl.tensor, token: tl.tensor, column: tl.tensor, real: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each entry's partner, and the factors of the entry and of its partner in the rotated entry."""
    # Triton sees that remainders run in whole words, and would load places chosen by `where` entry by entry.
    places, turned = token * PAIRS + column % PAIRS, column < 2 * PAIRS
    own = tl.load(cos + places, real & turned, 1).to(tl.float32)
    other = tl.load(sin + places, real & turned, 0).to(tl.float32)
    return (column + PAIRS) % (2 * PAIRS), own, tl.where(column < PAIRS, -other, other)


@triton.jit(do_not_specialize=["rows"])
def _norm_rope(
    source: tl.tensor,
    output: tl.tensor,
    weight: tl.tensor,
    eps: float,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: int,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, start = _starts(row, SHAPE, STRIDES)
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(source + start + column, inside, 0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
        values *= scale * tl.load(weight + column, column < WIDTH, 0).to(tl.float32)
    if cos is not None:
        partner, own, other = _rotation(cos, sin, token, column, row < rows, PAIRS)
        partners = tl.load(source + start + partner, inside & (column < 2 * PAIRS), 0).to(tl.float32)
        if weight is not None:
            partners *= scale * tl.load(weight + partner, column < 2 * PAIRS, 0).to(tl.float32)
        values = values * own + partners * other
    tl.store(output + row * WIDTH + column, values, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_rope_gradient(
    grad: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    weight_grads: tl.tensor,
    weight: tl.tensor,
    eps: float,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: int,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    program, column = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    if weight is not None:
        factors = tl.load(weight + column, column < WIDTH, 0).to(tl.float32)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(program * TILES, tl.minimum((program + 1) * TILES, tl.cdiv(rows, ROWS))):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
        token, start = _starts(row, SHAPE, STRIDES)
        inside = (row < rows) & (column < WIDTH)
        slopes = tl.load(grad + row * WIDTH + column, inside, 0).to(tl.float32)
        if cos is not None:
            partner, own, other = _rotation(cos, sin, token, column, row < rows, PAIRS)
            partners = tl.load(grad + row * WIDTH + partner, inside & (column < 2 * PAIRS), 0).to(tl.float32)
            slopes = slopes * own - partners * other
        if weight is not None:
            values = tl.load(source + start + column, inside, 0).to(tl.float32)
            # A row past the end counts as ones, since with an epsilon of 0 its zeros would add NaN to the sums.
            scale = tl.rsqrt(tl.where(row < rows, tl.sum(values * values, 1)[:, None] / WIDTH + eps, 1))
            values *= scale
            sums += slopes * values
            slopes *= factors
            slopes = (slopes - values * (tl.sum(slopes * values, 1)[:, None] / WIDTH)) * scale
        tl.store(target + start + column, slopes, inside)
    if weight is not None:
        tl.store(weight_grads + program * WIDTH + column, tl.sum(sums, 0)[None, :], column < WIDTH)


def _arguments(strided: Tensor, norm: Norm | None, rope: Rope | None) -> dict[str, Any]:
    tokens, groups, heads, width = strided.shape
    assert strided.stride(3) == 1
    columns = triton.next_power_of_2(width)
    return {
        "weight": norm.weight if norm else None,
        "eps": float(norm.eps) if norm else 0.0,
        "cos": rope.cos.contiguous() if rope else None,
        "sin": rope.sin.contiguous() if rope else None,
        "rows": tokens * groups * heads,
        "SHAPE": (groups, heads),
        # An axis of one entry may have any stride, which must not make a new kernel.
        "STRIDES": (strided.stride(0), strided.stride(1) * (groups > 1), strided.stride(2) * (heads > 1)),
        "WIDTH": width,
        "PAIRS": rope.cos.shape[1] if rope else 0,
        "ROWS": max(1, _TILE // columns),
        "COLUMNS": columns,
        "num_warps": min(16, max(_TILE, columns) // 512),
    }


def norm_rope(source: Tensor, norm: Norm | None, rope: Rope | None) -> Tensor:
    output, arguments = source.new_empty(source.shape), _arguments(source, norm, rope)
    _norm_rope[(triton.cdiv(arguments["rows"], arguments["ROWS"]),)](source, output, **arguments)
    return output


def norm_rope_gradient(
    grad: Tensor, source: Tensor | None, norm: Norm | None, rope: Rope | None, target: Tensor
) -> Tensor | None:
    assert grad.is_contiguous()
    arguments, tiles = _arguments(target, norm, rope), _TILES_PER_SUM if norm else 1
    programs = triton.cdiv(arguments["rows"], arguments["ROWS"] * tiles)
    weight_grads = grad.new_empty((programs, grad.shape[3]), dtype=torch.float32) if norm else None
    _norm_rope_gradient[(programs,)](grad, source, target, weight_grads, **arguments, TILES=tiles)
    return None if weight_grads is None else weight_grads.sum(0)
