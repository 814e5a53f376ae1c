"""Place a rank's values in the whole tensors of a checkpoint, which are the same in every layout.

A whole tensor has no vocabulary padding, has all gate rows before all up rows, and belongs to one expert at most. QKV
needs no care: the ranks hold consecutive rows of one matrix that is ordered by key-value head.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from megatron_rl.bridges.pieces import Piece


class Box(NamedTuple):
    """`data`, a view of live memory, lies at `offset` in the tensor `key` of size `whole`."""

    key: str
    whole: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor


def tensor_name(piece: Piece) -> str:
    return piece.name if piece.expert is None else f"{piece.name}/{piece.expert}"


def boxes(kind: str, piece: Piece, flat: Tensor, start: int, vocab_size: int) -> Iterator[Box]:
    """Cut into rectangles the part of `flat` that lies in the piece.

    Args:
        start: Where `flat` begins in the flattened piece. An optimizer's shard may begin before the piece, and may
            begin and end in the middle of a row.
    """
    key, axes, width = f"{kind}/{tensor_name(piece)}", len(piece.shape), math.prod(piece.shape[1:])
    height, runs = _rows(piece, vocab_size)
    whole, left = ((height, width * piece.count), width * piece.index) if piece.dim == 1 else ((height, width), 0)
    for first, count, top in runs:
        at, end = max(start, first * width), min(start + len(flat), (first + count) * width)
        while at < end:
            row, column = divmod(at, width)
            shape = (1 if column else max(1, (end - at) // width), min(width - column, end - at))
            data = flat.narrow(0, at - start, math.prod(shape)).view(shape[:axes])
            yield Box(key, whole[:axes], (top + row - first, left + column)[:axes], data)
            at += data.numel()


def _rows(piece: Piece, vocab_size: int) -> tuple[int, list[tuple[int, int, int]]]:
    """Return the whole's height, and each run of the piece's rows: its first, their number, its row in the whole."""
    rows = piece.shape[0]
    if piece.dim != 0:
        return rows, [(0, rows, 0)]
    if ".linear_fc1." in piece.name:
        half = rows // 2
        return rows * piece.count, [(0, half, half * piece.index), (half, half, half * (piece.count + piece.index))]
    height, top = rows * piece.count if piece.name.startswith("decoder.") else vocab_size, rows * piece.index
    return height, [(0, min(rows, height - top), top)]
