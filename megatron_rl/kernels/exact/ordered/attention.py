"""Flash attention, with one kernel for training, prefill and decoding.

A query takes its keys in blocks that are counted from position 0, wherever the keys are stored. Its tile may go on to
blocks that only later queries see. Those multiply its sums by exactly 1 and add exactly 0.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.exact.interface import WIDEST_HEAD, Sequences
from megatron_rl.kernels.exact.ordered.tiles import LOG2_E, UNFUSED, count_tiles, find_tile, row_sums

_SIDE_BYTES = 128  # a tile has 64 queries and 64 keys in bf16, and half as many of each in fp32


@triton.jit(do_not_specialize=["query_ends", "key_starts", "key_counts", "key_rows", "sequences"])
def _attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_norms: tl.tensor,
    query_ends: tl.tensor,
    key_starts: tl.tensor,
    key_counts: tl.tensor,
    key_rows: tl.tensor,
    sequences: int,
    scale: float,
    query_stride: int,
    query_head_stride: int,
    key_stride: int,
    key_head_stride: int,
    value_stride: int,
    value_head_stride: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """A row is one of the `GROUP` query heads that share a kv head, so that decoding reads each key once."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a sequence's last tiles take longest, so they start first
    sequence, first, end = find_tile(tile, query_ends, sequences, GROUP, SIDE)
    if first < end:
        kv_head, row, column = tl.program_id(1).to(tl.int64), first + tl.arange(0, SIDE)[:, None], tl.arange(0, COLUMNS)
        token, head = (row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
        in_head = (column < WIDTH)[None, :]
        queries = query + token * query_stride + head * query_head_stride + column[None, :]
        queries = tl.load(queries, (row < end) & in_head, 0)
        key += kv_head * key_head_stride
        value += kv_head * value_head_stride
        key_rows += tl.load(key_starts + sequence)
        to_position = tl.load(key_counts + sequence).to(tl.int32) - end // GROUP
        seen = (tl.minimum(first + SIDE, end) - 1) // GROUP + to_position + 1

        top = tl.full((SIDE, 1), -math.inf, tl.float32)
        masses, sums = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, COLUMNS), tl.float32)
        for start in range(0, seen, SIDE):
            position = start + tl.arange(0, SIDE)
            stored = tl.load(key_rows + position, position < seen, 0).to(tl.int64)[:, None]
            inside = (position < seen)[:, None] & in_head
            keys = tl.load(key + stored * key_stride + column[None, :], inside, 0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where(position[None, :] <= row // GROUP + to_position, scores, -math.inf)
            higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            fade, powers, top = tl.exp2(top - higher), tl.exp2(scores - higher), higher
            masses = masses * fade + powers
            values = tl.load(value + stored * value_stride + column[None, :], inside, 0)
            sums = tl.dot(powers.to(values.dtype), values, sums * fade, input_precision="ieee")

        mass, place = row_sums(masses), token * HEADS + head
        tl.store(output + place * WIDTH + column[None, :], sums * tl.div_rn(1.0, mass), (row < end) & in_head)
        tl.store(log_norms + place, (top + tl.log2(mass)) * (1 / LOG2_E), row < end)


def attention(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float) -> tuple[Tensor, Tensor]:
    (queries, heads, width), kv_heads, count = query.shape, key.shape[1], len(sequences.key_counts)
    assert width <= WIDEST_HEAD
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    output, log_norms = query.new_empty(query.shape), query.new_empty((queries, heads), dtype=torch.float32)
    group, side = heads // kv_heads, _SIDE_BYTES // query.itemsize
    if queries:
        _attention[count_tiles(queries * group, count, side), kv_heads](
            *(query, key, value, output, log_norms),
            *(sequences.query_edges[1:], sequences.key_starts, sequences.key_counts, sequences.key_rows, count),
            scale * LOG2_E.value,
            *(stride for operand in (query, key, value) for stride in operand.stride()[:2]),
            *(heads, group, width, max(16, triton.next_power_of_2(width)), side),
            num_warps=4,
            num_stages=3,
            **UNFUSED,
        )
    return output, log_norms
