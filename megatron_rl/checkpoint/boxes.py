"""Place a rank's values in the whole tensors of a checkpoint, which are the same in every layout.

A whole tensor has no vocabulary padding, and belongs to one expert at most. Fused parts that are interleaved by rank,
as gate and up are, lie one above the other. Those in groups of their own, as QKV by head, stay in Megatron's order.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from megatron_rl.bridges.fusion import placements, whole_shapes
from megatron_rl.bridges.pieces import Piece


class Box(NamedTuple):
    """`data`, a view of live memory, lies at `offset` in the tensor `key` of size `whole`."""

    key: str
    whole: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor


def tensor_name(piece: Piece) -> str:
    return piece.name if piece.expert is None else f"{piece.name}/{piece.expert}"


def boxes(kind: str, piece: Piece, flat: Tensor, start: int) -> Iterator[Box]:
    """Cut into rectangles the part of `flat` that lies in the piece.

    Args:
        start: Where `flat` begins in the flattened piece. An optimizer's shard may begin before the piece, and may
            begin and end in the middle of a row.
    """
    key, axes, width = f"{kind}/{tensor_name(piece)}", len(piece.shape), math.prod(piece.shape[1:])
    height, rows = whole_shapes(piece, 1)[0][0], piece.shape[0]
    whole, left = ((height, width * piece.count), width * piece.index) if piece.dim == 1 else ((height, width), 0)
    # Each run of the piece's rows: its first, their number, and its row in the whole.
    runs = [(0, rows, rows * piece.index if piece.dim == 0 else 0)]
    if piece.dim == 0 and not piece.rule.groups:
        runs = [(run.source, run.length, run.target) for run in placements(piece, [key])]
    for first, count, top in runs:
        at, end = max(start, first * width), min(start + len(flat), (first + count) * width)
        while at < end:
            row, column = divmod(at, width)
            shape = (1 if column else max(1, (end - at) // width), min(width - column, end - at))
            data = flat.narrow(0, at - start, math.prod(shape)).view(shape[:axes])
            yield Box(key, whole[:axes], (top + row - first, left + column)[:axes], data)
            at += data.numel()
