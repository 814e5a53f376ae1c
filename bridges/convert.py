"""Between a checkpoint's tensors and the ranks' pieces. A checkpoint that does not fit its config is refused."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from megatron_rl.bridges.architectures import is_classifier, reads_score_bias
from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.fusion import Placement, cut, placements, whole_shapes
from megatron_rl.bridges.names import VALUE_HEAD
from megatron_rl.bridges.pieces import Piece
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.rule_table import RuleTable
from megatron_rl.bridges.spellings import spelled
from megatron_rl.errors import InputError


class Converter:
    """Attributes:
    embedding, output_layer, output_bias: The names of these weights in a saved model.
    """

    def __init__(self, family: Family) -> None:
        self.family, self.rules = family, RuleTable(family)
        self.embedding, self.output_layer, self.output_bias = family.form.embedding_weight, family.form.output_layer, ""

    def open(self, checkpoint: HFCheckpoint) -> dict[str, Stored]:
        return self.respell(checkpoint.open())

    def respell(self, stored: Mapping[str, Stored]) -> dict[str, Stored]:
        """Return the tensors under the names that `save_pretrained` writes, however their files spell or stack them."""
        tensors: dict[str, Stored] = {}
        for given, whole in stored.items():
            for name, tensor in self._spelled(given, whole):
                if name in tensors:
                    raise InputError(f"The checkpoint holds {name} twice, in {tensors[name].name} and in {given}.")
                tensors[name] = tensor
        if self.family.hf.tie_word_embeddings and self.embedding not in tensors and self.output_layer in tensors:
            tensors[self.embedding] = tensors.pop(self.output_layer)
        if not reads_score_bias(self.family):
            tensors.pop(VALUE_HEAD[1], None)
        return tensors

    def _spelled(self, given: str, whole: Stored) -> Iterator[tuple[str, Stored]]:
        return spelled(given, whole, self.family, self.rules)

    def unit(self, piece: Piece) -> str:
        """Pieces of one unit travel in one bucket."""
        mate = self.rules.of_parameter(name, piece.layer)[0] if (name := piece.rule.bucket_mate) else piece.rule
        return mate.tensors(piece.layer, piece.expert)[0]

    def untrained(self, tensors: Mapping[str, Stored]) -> list[str]:
        """Return the tensors of the towers and of the multi-token-prediction layers."""
        first, form = self.family.hf.num_hidden_layers, self.family.form
        starts = tuple(f"{form.body}layers.{first + ahead}." for ahead in range(self.family.prediction_layers))
        return [name for name in tensors if name.startswith(starts) or form.is_outside(name)]

    def check_names(self, tensors: Mapping[str, Stored], wanted: set[str]) -> None:
        """Refuse a checkpoint whose tensors are not exactly `wanted`, but for a head that the model has no use for."""
        score, bias = VALUE_HEAD
        if missing := sorted(wanted - set(tensors) - ({bias} if is_classifier(self.family) else {score, bias})):
            lone = missing in ([self.embedding], [self.output_layer]) and not self.family.hf.tie_word_embeddings
            raise InputError(
                f"The checkpoint lacks {len(missing)} tensors that its config implies: {missing[:4]}."
                + " If the embedding is also the output layer, set tie_word_embeddings to true in config.json." * lone
            )
        unused = set(tensors) - wanted - {self.output_layer, self.output_bias, *self.untrained(tensors)}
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
        expected = self.hf_shapes(piece)
        stored = {name: tensors[name] for name in expected}
        if (shapes := [tensor.shape for tensor in stored.values()]) != (implied := list(expected.values())):
            given = [tensor.name for tensor in stored.values()]
            raise InputError(f"{given} have shapes {shapes} in the checkpoint, but the config implies {implied}.")
        if piece.rule.is_stacked:
            stored = {name: tensor.row(piece.expert or 0) for name, tensor in stored.items()}
        return cut(piece, stored, transposed=piece.rule.transposed)

    def hf_shapes(self, piece: Piece) -> dict[str, list[int]]:
        """Return the checkpoint's tensors that hold a piece."""
        names, experts = piece.hf_names, [self.family.experts] if piece.rule.is_stacked else []
        shapes = (shape[::-1] if piece.rule.transposed else shape for shape in whole_shapes(piece, len(names)))
        return {name: [*experts, *shape] for name, shape in zip(names, shapes, strict=True)}

    def placements(self, piece: Piece) -> list[Placement]:
        """Say where in those tensors the piece goes."""
        row = piece.expert if piece.rule.is_stacked else None
        return list(placements(piece, piece.hf_names, row, transposed=piece.rule.transposed))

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
