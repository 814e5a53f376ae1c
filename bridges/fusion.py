"""How Megatron fuses and shards a checkpoint's matrices, in both directions.

Q, K and V are interleaved by key-value head. Gate and up are interleaved by rank.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.pieces import Piece
from megatron_rl.bridges.reader import Stored


def _is_fused(piece: Piece, linear: str) -> bool:
    return piece.dim == 0 and f".{linear}." in piece.name


def whole_shapes(piece: Piece, family: Family) -> list[list[int]]:
    """Return the shapes of the matrices that a piece is cut from."""
    shape = [size * (piece.count if axis == piece.dim else 1) for axis, size in enumerate(piece.shape)]
    heights = [shape[0]]
    if _is_fused(piece, "linear_qkv"):
        keys = family.hf.num_key_value_heads * family.head_dim
        heights = [shape[0] - 2 * keys, keys, keys]
    elif _is_fused(piece, "linear_fc1"):
        heights = [shape[0] // 2] * 2
    return [[height, *shape[1:]] for height in heights]


def cut(piece: Piece, matrices: Sequence[Tensor | Stored], family: Family) -> Tensor:
    """Return a piece, touching no more of the matrices than it needs. Gate and up may come as one."""
    if _is_fused(piece, "linear_fc1") and len(matrices) == 1:
        half = matrices[0].shape[0] // 2
        matrices = [matrices[0].narrow(0, start, half) for start in (0, half)]
    heads = family.hf.num_key_value_heads if _is_fused(piece, "linear_qkv") else piece.count
    sharing = max(1, piece.count // heads)  # with more ranks than key-value heads, several divide one head's rows
    dim, index, count = piece.dim or 0, piece.index // sharing, piece.count // sharing
    shares = [part.narrow(dim, part.shape[dim] // count * index, part.shape[dim] // count) for part in matrices]
    if len(shares) == 1:
        return shares[0].contiguous()
    fused = torch.cat([share.contiguous().unflatten(0, (heads // count, -1)) for share in shares], 1)
    return fused.flatten(0, 1).chunk(sharing)[piece.index % sharing]


class Span(NamedTuple):
    """`length` entries along a piece's `dim`, from `source` in the piece to `target` in one of its matrices."""

    matrix: int
    source: int
    target: int
    length: int


def spans(piece: Piece, family: Family) -> Iterator[Span]:
    """The reverse of `cut`: say where each stretch of a piece belongs."""
    dim, shapes = piece.dim or 0, whole_shapes(piece, family)
    groups = family.hf.num_key_value_heads if _is_fused(piece, "linear_qkv") else piece.count
    at = -piece.index * piece.shape[dim]  # walks the fused whole, counted from the start of the piece
    for group in range(groups):
        for matrix, shape in enumerate(shapes):
            length = shape[dim] // groups
            start, stop = max(at, 0), min(at + length, piece.shape[dim])
            if start < stop:
                yield Span(matrix, start, group * length + start - at, stop - start)
            at += length


def join(pieces: Sequence[Piece], parts: Sequence[Tensor], family: Family) -> list[Tensor]:
    """From every rank's part of one parameter, return the matrices, each in new memory."""
    dim, matrices = pieces[0].dim or 0, [parts[0].new_empty(shape) for shape in whole_shapes(pieces[0], family)]
    for piece, part in zip(pieces, parts, strict=True):
        for matrix, source, target, length in spans(piece, family):
            matrices[matrix].narrow(dim, target, length).copy_(part.narrow(dim, source, length))
    return matrices
