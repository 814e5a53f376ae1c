"""The checkpoint that a model starts from: how its weights are loaded, and what a saved model keeps of it."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.bridges.auto_convert import AutoConverter
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.checkpoint import HFCheckpoint, read_json
from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.pieces import Slots
from megatron_rl.bridges.reader import Stored
from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError
from megatron_rl.progress import counting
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
        with together():
            _fit(family, checkpoint)
        base = converter_for(family)
        if family.hf.tie_word_embeddings and config.model.head == "lm":
            base = _as_stored(base, checkpoint, self.dtype)
        self._base, self.base_is_tied = base, bool(base.family.hf.tie_word_embeddings)
        self.converter = _untied(base.family, checkpoint) if untie and self.base_is_tied else base
        self.family = self.converter.family

    def stored(self) -> dict[str, Stored]:
        """Return the checkpoint's tensors, with a tied matrix under both of its names."""
        tensors = self._base.open(self.checkpoint)
        if self.base_is_tied and self._base.embedding in tensors:
            tensors.setdefault(self._base.output_layer, tensors[self._base.embedding])
        return tensors

    def load(self, slots: Slots) -> None:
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
        done, total = 0, sum(math.prod(piece.shape) * piece.dtype.itemsize for piece in slots)
        with counting("of weights read", lambda: done, total, in_bytes=True), together():
            for piece, places in slots.items():
                values = self.converter.read(tensors, piece).to(piece.dtype)
                for slot in places:
                    slot.data.copy_(values)
                done += values.nbytes

    def untrained_tensors(self) -> Iterator[Mapping[str, Tensor]]:
        """Yield, one by one, the checkpoint's tensors that the model does not hold and a saved model must keep."""
        if self._untrained:
            tensors = self.converter.open(self.checkpoint)
            for name in self._untrained:
                stored = tensors[name]
                values = stored.contiguous()  # a view of a file, in which tensors may share their memory
                yield {name: values.to(self.dtype) if stored.reader.is_quantized(stored.name) else values.clone()}

    def hf_config_changes(self) -> dict[str, Any]:
        """How a saved config.json differs from the checkpoint's."""
        from transformers import CONFIG_MAPPING

        family, source = self.family, read_json(self.checkpoint.folder / "config.json")
        changes: dict[str, Any] = {"dtype": self._config.model.dtype, "architectures": [family.architecture]}
        if self._config.model.head == "value":
            changes |= {"architectures": [family.critic_architecture], "classifier_dropout": 0}
            changes |= {"id2label": {0: "value"}, "label2id": {"value": 0}}
        if not family.hf.tie_word_embeddings:
            changes["tie_word_embeddings"] = False
        if source.get("model_type") not in CONFIG_MAPPING:  # so that it loads without the code that it came with
            changes["model_type"] = family.whole_config.model_type
        if isinstance(text := source.get("text_config"), dict):  # a server reads these from the inner config
            kept = {key: value for key, value in text.items() if key not in ("torch_dtype", "auto_map")}
            changes["text_config"] = kept | {
                key: changes[key] for key in ("dtype", "tie_word_embeddings") if key in changes
            }
        return changes | ({"token_classification_bias": True} if "token_classification_bias" in source else {})


def converter_for(family: Family) -> Converter:
    return AutoConverter(family) if isinstance(family, AutoFamily) else Converter(family)


def read_teacher_rows(family: Family, checkpoint: HFCheckpoint, rows: range) -> dict[str, Tensor]:
    """Return rows of the output layer's `weight` and of any `bias`, with zeros for those past the end."""
    tensors, hf = (converter := converter_for(family)).open(checkpoint), family.hf
    name = converter.output_layer
    name = converter.embedding if hf.tie_word_embeddings and name not in tensors else name
    if name not in tensors:
        raise InputError(f"The teacher {checkpoint.name} has no tensor {name}.")
    if (shape := tensors[name].shape) != (implied := [hf.vocab_size, family.head_width]):
        raise InputError(f"The teacher's {name} has shape {shape}, but its config implies {implied}.")
    names = {"weight": name, "bias": converter.output_bias}
    return {kind: _read_rows(tensors[name], rows.start, len(rows)) for kind, name in names.items() if name in tensors}


def _fit(family: Family, checkpoint: HFCheckpoint) -> None:
    family.fit_to(checkpoint.open())
    vars(family).pop("layer_specs", None)  # they are cached, and may depend on the checkpoint's dtypes


def _read_rows(matrix: Stored, start: int, count: int) -> Tensor:
    """Return `count` rows of a matrix or a vector, with zeros for those past its end."""
    if (real := min(count, matrix.shape[0] - start)) <= 0:
        return torch.zeros(count, *matrix.shape[1:])
    return F.pad(matrix.narrow(0, start, real).contiguous(), (0, 0, 0, count - real)[-2 * len(matrix.shape) :])


def _as_stored(converter: Converter, checkpoint: HFCheckpoint, dtype: torch.dtype) -> Converter:
    """Untie a tied model whose checkpoint has two different matrices, as transformers does. Ranks share the rows."""
    same, family = True, converter.family
    with together():
        tensors = converter.open(checkpoint)
        if converter.output_layer in tensors:
            both = tensors[converter.embedding], tensors[converter.output_layer]
            count = -(-family.hf.vocab_size // dist.get_world_size())
            same = both[0].shape == both[1].shape and torch.equal(
                *(_read_rows(matrix, dist.get_rank() * count, count).to(dtype) for matrix in both)
            )
    return converter if all(gather(same)) else _untied(family, checkpoint)


def _untied(family: Family, checkpoint: HFCheckpoint) -> Converter:
    config = copy.deepcopy(family.whole_config)
    config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
    untied = type(family)(config)
    with together():
        _fit(untied, checkpoint)
    return converter_for(untied)
