"""The checkpoint that a model starts from: how its weights are loaded, and what a saved model keeps of it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.bridges.checkpoint import HFCheckpoint, read_json
from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.names import HF_EMBEDDING, HF_OUTPUT_LAYER
from megatron_rl.bridges.pieces import Piece, Slot
from megatron_rl.bridges.reader import Stored
from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError
from megatron_rl.ranks import gather, together


class Pretrained:
    """Building one is a collective.

    Args:
        untie: Give a tied output layer its own copy of the embedding, so that an adapter can change them apart.

    Attributes:
        base_is_tied: Whether transformers ties the checkpoint's embedding and output layer, whatever `untie` says.
    """

    def __init__(self, family: Family, checkpoint: HFCheckpoint, config: WorkerConfig, untie: bool = False) -> None:
        self.checkpoint, self._config = checkpoint, config
        self.dtype: torch.dtype = getattr(torch, config.model.dtype)
        if family.hf.tie_word_embeddings and config.model.head == "lm":
            family = _as_stored(family, checkpoint, self.dtype)
        self._base, self.base_is_tied = family, bool(family.hf.tie_word_embeddings)
        self.family = _untied(family) if untie and self.base_is_tied else family
        self.converter = Converter(self.family)

    def stored(self) -> dict[str, Stored]:
        """Return the checkpoint's tensors, with a tied matrix under both of its names."""
        tensors = Converter(self._base).open(self.checkpoint)
        if self.base_is_tied and HF_EMBEDDING in tensors:
            tensors.setdefault(HF_OUTPUT_LAYER, tensors[HF_EMBEDDING])
        return tensors

    def load(self, slots: Mapping[Piece, list[Slot]]) -> None:
        """Read this rank's slices of the checkpoint. A collective: a fault on one rank is raised on all."""
        with together():
            names = {name for piece in slots for name in piece.hf_names}
        names = set().union(*gather(names))
        with together():
            self.checkpoint.refuse_other_adapter(self._config.lora)
            tensors = self.stored()
            self._untrained = self.converter.untrained(tensors)
            if dist.get_rank() == 0:
                self.converter.check_names(tensors, names)
        with together():
            for piece, places in slots.items():
                values = self.converter.read(tensors, piece)
                for slot in places:
                    slot.data.copy_(values)

    def untrained_tensors(self) -> Iterator[Mapping[str, Tensor]]:
        """Yield, one by one, the checkpoint's tensors that the model does not hold and a saved model must keep."""
        if self._untrained:
            tensors = self.converter.open(self.checkpoint)
            for name in self._untrained:
                stored = tensors[name]
                values = stored.contiguous()  # a view of a file, in which tensors may share their memory
                yield {name: values.to(self.dtype) if stored.reader.is_fp8(stored.name) else values.clone()}

    def hf_config_changes(self) -> dict[str, Any]:
        """How a saved config.json differs from the checkpoint's."""
        family, source = self.family, read_json(self.checkpoint.folder / "config.json")
        changes: dict[str, Any] = {"dtype": self._config.model.dtype, "architectures": [family.architecture]}
        if self._config.model.head == "value":
            changes |= {"architectures": [family.critic_architecture], "classifier_dropout": 0}
            changes |= {"id2label": {0: "value"}, "label2id": {"value": 0}}
        if not family.hf.tie_word_embeddings:
            changes["tie_word_embeddings"] = False
        return changes | ({"token_classification_bias": True} if "token_classification_bias" in source else {})


def read_teacher_rows(family: Family, checkpoint: HFCheckpoint, rows: range) -> Tensor:
    """Return rows of the output layer, with zeros for those past its end."""
    tensors, hf = Converter(family).open(checkpoint), family.hf
    name = HF_EMBEDDING if hf.tie_word_embeddings and HF_OUTPUT_LAYER not in tensors else HF_OUTPUT_LAYER
    if name not in tensors:
        raise InputError(f"The teacher {checkpoint.name} has no tensor {name}.")
    if (shape := tensors[name].shape) != (implied := [hf.vocab_size, hf.hidden_size]):
        raise InputError(f"The teacher's {name} has shape {shape}, but its config implies {implied}.")
    return _read_rows(tensors[name], rows.start, len(rows))


def _read_rows(matrix: Stored, start: int, count: int) -> Tensor:
    """Return `count` rows of a matrix, with zeros for those past its end."""
    if (real := min(count, matrix.shape[0] - start)) <= 0:
        return torch.zeros(count, matrix.shape[1])
    return F.pad(matrix.narrow(0, start, real).contiguous(), (0, 0, 0, count - real))


def _as_stored(family: Family, checkpoint: HFCheckpoint, dtype: torch.dtype) -> Family:
    """Untie a tied model whose checkpoint has two different matrices, as transformers does. Ranks share the rows."""
    same = True
    with together():
        tensors = Converter(family).open(checkpoint)
        if HF_OUTPUT_LAYER in tensors:
            both = tensors[HF_EMBEDDING], tensors[HF_OUTPUT_LAYER]
            count = -(-family.hf.vocab_size // dist.get_world_size())
            same = both[0].shape == both[1].shape and torch.equal(
                *(_read_rows(matrix, dist.get_rank() * count, count).to(dtype) for matrix in both)
            )
    return family if all(gather(same)) else _untied(family)


def _untied(family: Family) -> Family:
    hf = copy.deepcopy(family.hf)
    hf.tie_word_embeddings = False
    return type(family)(hf)
