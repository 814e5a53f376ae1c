"""Where a piece lies in the whole matrices that Megatron fuses and shards. Both directions follow `placements`.

`names` has a name for each part of the piece's rule, or one for a tensor that has the parts one above the other.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.bridges.pieces import Piece
from megatron_rl.bridges.reader import Stored


class Placement(NamedTuple):
    """A stretch of a piece along `dim`, and its place in the whole tensor `name`, or in one `row` of that.

    A `transposed` tensor has the piece's columns as its rows.
    """

    name: str
    row: int | None
    dim: int
    source: int
    target: int
    length: int
    transposed: bool = False

    def copy(self, part: Tensor, tensors: Mapping[str, Tensor]) -> None:
        whole = tensors[self.name] if self.row is None else tensors[self.name][self.row]
        whole = whole.T if self.transposed else whole
        self._stretch(whole if whole.ndim else whole[None], self.target).copy_(self._stretch(part, self.source))

    def _stretch(self, tensor: Tensor, start: int) -> Tensor:
        """A view takes as long to make as a small expert takes to copy."""
        is_all = (start, self.length) == (0, tensor.shape[self.dim])
        return tensor if is_all else tensor.narrow(self.dim, start, self.length)


def whole_shapes(piece: Piece, tensors: int) -> list[list[int]]:
    """Return the shapes of the tensors that a piece is cut from, given their number."""
    height, *rest = (size * (piece.count if axis == piece.dim else 1) for axis, size in enumerate(piece.shape))
    if piece.dim != 0:
        return [[height, *rest]]
    parts = [1] if tensors == 1 else piece.rule.parts
    return [[(piece.rule.rows or height) * part // sum(parts), *rest] for part in parts]


def placements(
    piece: Piece, names: Sequence[str], row: int | None = None, *, transposed: bool = False
) -> Iterator[Placement]:
    """Say where each stretch of a piece belongs, in the piece's order. The vocabulary's padding belongs nowhere."""
    dim = piece.dim or 0
    sizes = [shape[dim] for shape in whole_shapes(piece, len(piece.rule.parts))]
    groups = 1 if len(sizes) == 1 else piece.rule.groups or piece.count
    # It walks the fused whole, counted from the start of the piece.
    at = -(piece.index * piece.shape[dim] if piece.first is None else piece.first)
    for group in range(groups):
        for part, size in enumerate(sizes):
            name, top = (names[0], sum(sizes[:part])) if len(names) == 1 else (names[part], 0)
            length = size // groups
            start, stop = max(at, 0), min(at + length, piece.shape[dim])
            if start < stop:
                yield Placement(name, row, dim, start, top + group * length + start - at, stop - start, transposed)
            at += length


def cut(piece: Piece, tensors: Mapping[str, Tensor | Stored], *, transposed: bool = False) -> Tensor:
    """Return a piece, touching no more of the tensors than it needs. Its padding is zeros."""
    names = list(tensors)
    found = []
    for one in placements(piece, names):
        stretch = tensors[one.name].narrow(1 - one.dim if transposed else one.dim, one.target, one.length).contiguous()
        found.append(stretch.T if transposed else stretch)
    if piece.rule.rows and (padding := piece.shape[0] - sum(map(len, found))):
        found.append(torch.zeros(padding, *tensors[names[0]].shape[1:], dtype=piece.dtype))
    return found[0] if len(found) == 1 else torch.cat(found, piece.dim or 0)
