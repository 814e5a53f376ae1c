"""Between a checkpoint's tensors and the ranks' pieces. A checkpoint that does not fit its config is refused."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.bridges.architectures import is_classifier
from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.fusion import cut, spans, whole_shapes
from megatron_rl.bridges.mbridge_mapping import MBridgeMapping
from megatron_rl.bridges.names import EMBEDDING, HF_EMBEDDING, HF_OUTPUT_LAYER, OUTPUT_LAYER, VALUE_HEAD
from megatron_rl.bridges.pieces import Piece
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.spellings import respell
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
        self.family, self.mapping = family, MBridgeMapping(family)

    def open(self, checkpoint: HFCheckpoint) -> dict[str, Stored]:
        """Return the checkpoint's tensors under the names of `hf_names`, however its files spell and stack them."""
        return respell(checkpoint.open(), self.family, self.mapping)

    def hf_names(self, piece: Piece) -> list[str]:
        return self.mapping.hf_names(piece.name, piece.expert)

    def _is_stacked(self, piece: Piece) -> bool:
        """Whether `save_pretrained` writes all of a layer's experts in one tensor."""
        return piece.expert is not None and self.hf_names(piece) == self.mapping.hf_names(piece.name, -1)

    def unit(self, piece: Piece) -> str:
        """Pieces of one unit travel in one bucket. SGLang fuses MLA's two down projections only within a call."""
        return self.hf_names(piece)[0].replace("q_a_proj", "kv_a_proj_with_mqa")

    def untrained(self, tensors: Mapping[str, Stored]) -> list[str]:
        """Return the tensors of the multi-token-prediction layers."""
        first = self.family.hf.num_hidden_layers
        starts = tuple(f"model.layers.{first + ahead}." for ahead in range(self.family.prediction_layers))
        return [name for name in tensors if name.startswith(starts)]

    def check_names(self, tensors: Mapping[str, Stored], wanted: set[str]) -> None:
        """Refuse a checkpoint whose tensors are not exactly `wanted`, but for a head that the model has no use for."""
        score, bias = VALUE_HEAD
        if missing := sorted(wanted - set(tensors) - ({bias} if is_classifier(self.family) else {score, bias})):
            lone = missing in ([HF_EMBEDDING], [HF_OUTPUT_LAYER]) and not self.family.hf.tie_word_embeddings
            raise InputError(
                f"The checkpoint lacks {len(missing)} tensors that its config implies: {missing[:4]}."
                + " If the embedding is also the output layer, set tie_word_embeddings to true in config.json." * lone
            )
        unused = set(tensors) - wanted - {HF_OUTPUT_LAYER, *self.untrained(tensors)}
        if score not in wanted:
            unused -= {"v_head.summary.weight", "v_head.summary.bias"}  # TRL's PPO saved these with a policy
        elif score in tensors and len(shape := tensors[score].shape) == 2 and shape[0] != 1:
            raise InputError(f"The checkpoint scores {shape[0]} labels. A critic starts from a model with one label.")
        if unused:
            raise InputError(f"The checkpoint has {len(unused)} tensors that would be ignored: {sorted(unused)[:4]}.")

    def read(self, tensors: Mapping[str, Stored], piece: Piece) -> Tensor:
        """Read one piece, and no more of the checkpoint than it needs."""
        if piece.name in VALUE_HEAD and piece.name not in tensors:
            return torch.zeros(piece.shape, dtype=piece.dtype)  # a new critic predicts 0, in every layout
        names, expected = self.hf_names(piece), list(self.hf_shapes(piece).values())
        stored, stacked = [tensors[name] for name in names], self._is_stacked(piece)
        if (shapes := [tensor.shape for tensor in stored]) != expected:
            given = [tensor.name for tensor in stored]
            raise InputError(f"{given} have shapes {shapes} in the checkpoint, but the config implies {expected}.")
        if piece.name in (EMBEDDING, OUTPUT_LAYER):
            return read_rows(stored[0], piece.index * piece.shape[0], piece.shape[0])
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


def read_rows(matrix: Stored, start: int, count: int) -> Tensor:
    """Return `count` rows of a matrix, with zeros for those past its end."""
    if (real := min(count, matrix.shape[0] - start)) <= 0:
        return torch.zeros(count, matrix.shape[1])
    return F.pad(matrix.narrow(0, start, real).contiguous(), (0, 0, 0, count - real))
