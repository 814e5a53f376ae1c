"""Matrix products, on the tensor cores in bf16 and with fp32 sums.

One program adds up an output's whole inner axis, from its start. An axis that TP may split is first cut into eight
parts, whose sums are added as a balanced tree. A rank holds a branch of that tree, and the ranks then exchange their
fp32 sums and finish the same tree. An all-reduce would add them in an order of its own.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.exact.interface import RANK_COUNTS, Split
from megatron_rl.kernels.exact.ordered.tiles import UNFUSED, count_tiles, find_tile

_BAND = tl.constexpr(8)  # so many tiles of rows take each tile of the weight in turn, while the cache holds it


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


def _tile(dtype: torch.dtype, part: int, is_tree: bool) -> _Tile:
    if dtype == torch.float32:  # without the tensor cores
        return _Tile(64, 64, 16)
    # A tree keeps up to four tiles of sums in the registers.
    return _Tile(128, 64 if is_tree else 128, 32 if part % 64 else 64)


@triton.jit
def _tree(
    left: tl.tensor,
    right: tl.tensor,
    real_rows: tl.tensor,
    real_columns: tl.tensor,
    steps: tl.tensor,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Add up `PARTS` parts of the inner axis, which start at the pointers `[rows, 1]` and `[1, columns]`."""
    if PARTS > 1:
        half: tl.constexpr = PARTS // 2 * PART
        sums = _tree(left, right, real_rows, real_columns, steps, PARTS // 2, PART, DEPTH)
        sums += _tree(left + half, right + half, real_rows, real_columns, steps, PARTS // 2, PART, DEPTH)
    else:
        sums = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
        for step in range(steps):
            inner = step * DEPTH + tl.arange(0, DEPTH)
            values = tl.load(left + inner[None, :], real_rows & (inner < PART)[None, :], 0)
            factors = tl.load(right + inner[:, None], real_columns & (inner < PART)[:, None], 0)
            sums = tl.dot(values, factors, sums, input_precision="ieee")
    return sums


# Triton would drop a loop that it knows to have one step, and then move the tree's next sum into that step's `tl.dot`.
@triton.jit(do_not_specialize=["ends", "rows", "experts", "row_tiles", "steps"])
def _product(
    source: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    ends: tl.tensor,
    rows: int,
    experts: int,
    row_tiles: int,
    steps: int,
    source_stride: int,
    expert_stride: int,
    weight_stride: int,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    in_band: tl.constexpr = _BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    band, place = tl.program_id(0) // in_band * _BAND, tl.program_id(0) % in_band
    height = tl.minimum(row_tiles - band, _BAND)
    if ends is None:
        first, end = (band + place % height) * ROWS, rows
    else:
        expert, first, end = find_tile(band + place % height, ends, experts, 1, ROWS)
        weights += expert.to(tl.int64) * expert_stride
    if first < end:
        row = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
        column = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        left, right = source + row * source_stride, weights + column * weight_stride
        sums = _tree(left, right, row < end, column < OUTPUTS, steps, PARTS, PART, DEPTH)
        if bias is not None:
            sums += tl.load(bias + column, column < OUTPUTS, 0).to(tl.float32)
        tl.store(output + row * OUTPUTS + column, sums, (row < end) & (column < OUTPUTS))


def multiply(
    output: Tensor, rows: Tensor, weights: Tensor, ends: Tensor | None, bias: Tensor | None, ranks: int | None
) -> Tensor:
    """Fill the first rows of `output` with the branch of one of `ranks` ranks, or without `ranks` with a plain sum."""
    experts, outputs, inputs = weights.shape
    assert rows.shape[1] == inputs
    assert rows.stride(1) == weights.stride(2) == 1
    # An axis that eight does not divide has fewer parts, but still one for each rank that can take an equal share.
    parts = 1 if ranks is None else math.gcd(inputs * ranks, max(RANK_COUNTS)) // ranks
    tile = _tile(rows.dtype, part := inputs // parts, is_tree=ranks is not None)
    row_tiles = triton.cdiv(len(rows), tile.rows) if ends is None else count_tiles(len(rows), experts, tile.rows)
    _product[(row_tiles * triton.cdiv(outputs, tile.columns),)](
        *(rows, weights, bias, output, ends, len(rows), experts, row_tiles, triton.cdiv(part, tile.depth)),
        *(rows.stride(0), 0 if ends is None else weights.stride(0), weights.stride(1), outputs, parts, part, *tile),
        num_warps=8,
        num_stages=3,
        **UNFUSED,
    )
    return output


def add_branches(sums: Tensor) -> Tensor:
    """Finish the tree, from the ranks' fp32 sums along the first axis."""
    while len(sums) > 1:
        sums = sums[0::2] + sums[1::2]
    return sums[0]


def _over_ranks(
    rows: Tensor, weights: Tensor, ends: Tensor | None, bias: Tensor | None, split: Split | None, dtype: torch.dtype
) -> Tensor:
    count, outputs, ranks = len(rows), weights.shape[1], None if split is None else split.ranks
    if ranks not in (None, *RANK_COUNTS):
        raise ValueError(f"True On-Policy mode splits a product over one of {RANK_COUNTS} ranks, and not {ranks}.")
    if not count or not outputs:
        return rows.new_empty((count, outputs), dtype=dtype)
    if split is None or split.ranks == 1:
        return multiply(rows.new_empty((count, outputs), dtype=dtype), rows, weights, ends, bias, ranks)
    # Each rank finishes the tree for an equal share of the rows. Rows past the end are never written, and are dropped.
    assert not (split.scatter and count % split.ranks)
    sent = rows.new_empty((split.ranks, triton.cdiv(count, split.ranks), outputs), dtype=torch.float32)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, multiply(sent, rows, weights, ends, None, ranks), group=split.group)
    own = add_branches(received)
    own = (own if bias is None else own + bias).to(dtype)
    if split.scatter:
        return own
    whole = own.new_empty((split.ranks * len(own), outputs))
    dist.all_gather(list(whole.chunk(split.ranks)), own, split.group)
    return whole[:count]


def linear(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    split: Split | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return _over_ranks(rows, weight[None], None, bias, split, dtype or rows.dtype)


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, *, split: Split | None = None) -> Tensor:
    return _over_ranks(rows, weights, ends, None, split, rows.dtype)
