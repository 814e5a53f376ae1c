"""Between a checkpoint's tensors and the ranks' pieces. A checkpoint that does not fit its config is refused."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.bridges.adapter import EMBEDDING, OUTPUT_LAYER, VALUE_HEAD, Adapter
from megatron_rl.bridges.checkpoint import CheckpointReader
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.fusion import cut, spans, whole_shapes
from megatron_rl.bridges.pieces import Piece
from megatron_rl.errors import InputError


class Placement(NamedTuple):
    """A stretch of a piece, and its place in the checkpoint's tensor `name`, or in one `row` of that."""

    name: str
    row: int | None
    dim: int
    source: int
    target: int
    length: int

    def copy(self, part: Tensor, tensors: Mapping[str, Tensor]) -> None:
        whole = tensors[self.name] if self.row is None else tensors[self.name][self.row]
        self._stretch(whole, self.target).copy_(self._stretch(part, self.source))

    def _stretch(self, tensor: Tensor, start: int) -> Tensor:
        """A view takes as long to make as a small expert takes to copy."""
        return (
            tensor
            if (start, self.length) == (0, tensor.shape[self.dim])
            else tensor.narrow(self.dim, start, self.length)
        )


class Converter:
    def __init__(self, family: Family) -> None:
        self.family, self.adapter = family, Adapter(family)

    def hf_names(self, piece: Piece) -> list[str]:
        return self.adapter.hf_names(piece.name, piece.expert)

    def _is_stacked(self, piece: Piece) -> bool:
        """Whether the checkpoint holds all of a layer's experts in one tensor."""
        return piece.expert is not None and self.hf_names(piece) == self.adapter.hf_names(piece.name, -1)

    def unit(self, piece: Piece) -> str:
        """Pieces of one unit travel in one bucket. SGLang fuses MLA's two down projections only within a call."""
        return self.hf_names(piece)[0].replace("q_a_proj", "kv_a_proj_with_mqa")

    def untrained(self, reader: CheckpointReader) -> list[str]:
        """Return the tensors of the multi-token-prediction layers."""
        first = self.family.hf.num_hidden_layers
        starts = tuple(f"model.layers.{first + ahead}." for ahead in range(self.family.prediction_layers))
        return [name for name in reader.tensors if name.startswith(starts)]

    def check_names(self, reader: CheckpointReader, wanted: set[str]) -> None:
        """Refuse a checkpoint whose tensors are not exactly `wanted`."""
        if missing := sorted(wanted - set(reader.tensors) - set(VALUE_HEAD)):
            raise InputError(f"The checkpoint lacks {len(missing)} tensors that its config implies: {missing[:4]}.")
        unused = {name for name in set(reader.tensors) - wanted if not name.endswith("rotary_emb.inv_freq")}
        unused.difference_update(self.untrained(reader))
        if VALUE_HEAD[0] in wanted:
            unused.discard("lm_head.weight")
        if self.family.hf.tie_word_embeddings and "lm_head.weight" in unused:
            unused.remove("lm_head.weight")
            if not torch.equal(reader.read("lm_head.weight"), reader.read("model.embed_tokens.weight")):
                raise InputError("tie_word_embeddings is true, but lm_head.weight differs from the embedding.")
        if unused:
            raise InputError(f"The checkpoint has {len(unused)} tensors that would be ignored: {sorted(unused)[:4]}.")

    def read(self, reader: CheckpointReader, piece: Piece) -> Tensor:
        """Read one piece, and no more of the checkpoint than it needs."""
        if piece.name in VALUE_HEAD and piece.name not in reader.tensors:
            return torch.zeros(piece.shape, dtype=piece.dtype)  # a new critic predicts 0, in every layout
        names, expected = self.hf_names(piece), list(self.hf_shapes(piece).values())
        stored, stacked = [reader.stored(name) for name in names], self._is_stacked(piece)
        if (shapes := [tensor.shape for tensor in stored]) != expected:
            raise InputError(f"{names} have shapes {shapes} in the checkpoint, but the config implies {expected}.")
        if piece.name in (EMBEDDING, OUTPUT_LAYER):
            return read_rows(reader, names[0], piece.index * piece.shape[0], piece.shape[0])
        return cut(piece, [tensor.row(piece.expert or 0) for tensor in stored] if stacked else stored, self.family)

    def hf_shapes(self, piece: Piece) -> dict[str, list[int]]:
        """Return the checkpoint's tensors that hold a piece."""
        names, shapes = self.hf_names(piece), whole_shapes(piece, self.family)
        if piece.name in (EMBEDDING, OUTPUT_LAYER):
            shapes = [[self.family.hf.vocab_size, piece.shape[1]]]
        elif len(names) == 1:
            shapes = [[sum(shape[0] for shape in shapes), *shapes[0][1:]]]
        experts = [self.family.experts] if self._is_stacked(piece) else []
        return {name: [*experts, *shape] for name, shape in zip(names, shapes, strict=True)}

    def placements(self, piece: Piece) -> list[Placement]:
        """Say where in those tensors the piece goes. The vocabulary's padding goes nowhere."""
        names, shapes = self.hf_names(piece), whole_shapes(piece, self.family)
        row, found = piece.expert if self._is_stacked(piece) else None, []
        for matrix, source, target, length in spans(piece, self.family):
            if len(names) == 1:  # the checkpoint has the matrices one above the other
                matrix, target = 0, target + sum(shape[0] for shape in shapes[:matrix])
            if piece.name in (EMBEDDING, OUTPUT_LAYER):
                length = min(length, self.family.hf.vocab_size - target)
            if length > 0:
                found.append(Placement(names[matrix], row, piece.dim or 0, source, target, length))
        return found

    def to_hf(self, parts: Mapping[Piece, Tensor]) -> dict[str, Tensor]:
        """Join all the pieces of some units into new tensors under their Hugging Face names."""
        tensors: dict[str, Tensor] = {}
        for piece, part in parts.items():
            tensors |= {
                name: part.new_empty(shape) for name, shape in self.hf_shapes(piece).items() if name not in tensors
            }
            for placement in self.placements(piece):
                placement.copy(part, tensors)
        return tensors


def read_rows(reader: CheckpointReader, name: str, start: int, count: int) -> Tensor:
    """Return `count` rows of a matrix, with zeros for those past its end."""
    matrix = reader.stored(name)
    if (real := min(count, matrix.shape[0] - start)) <= 0:
        return torch.zeros(count, matrix.shape[1])
    return F.pad(matrix.narrow(0, start, real).contiguous(), (0, 0, 0, count - real))
