"""`Converter` for an `AutoFamily`. A piece is a run of rows of one tensor of the checkpoint, and has its name."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron_rl.bridges.auto_family import AutoFamily, is_router_bias
from megatron_rl.bridges.checkpoint import HFCheckpoint
from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.names import VALUE_HEAD
from megatron_rl.bridges.pieces import Piece
from megatron_rl.bridges.places import Place, checkpoint_places
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.spellings import DERIVED


class AutoConverter(Converter):
    """Attributes:
    places: Of the language model's tensors and of a critic's value head, by their names in a checkpoint.
    """

    family: AutoFamily

    def __init__(self, family: AutoFamily) -> None:
        self.family, model = family, family.model
        self.places = checkpoint_places(model)
        score, bias = VALUE_HEAD
        self.places |= {score: Place(score, 0, (1, family.head_width)), bias: Place(bias, 0, (1,))}
        self._held: dict[str, list[str]] = defaultdict(list)
        for name, place in self.places.items():
            self._held[place.owner].append(name)
        paths = {module: path for path, module in model.named_modules()}
        head = paths[model.get_output_embeddings()]
        self.embedding = self._saved_name(f"{paths[model.get_input_embeddings()]}.weight")
        self.output_layer, self.output_bias = self._saved_name(f"{head}.weight"), self._saved_name(f"{head}.bias")

    def _saved_name(self, parameter: str) -> str:
        from transformers.core_model_loading import revert_weight_conversion

        return next(iter(revert_weight_conversion(self.family.model, {parameter: torch.empty(0)})))

    def pieces(self, owner: str, held: range, rank: int, dtype: torch.dtype) -> Iterator[tuple[Piece, int]]:
        """Yield the pieces in a run of a flattened parameter or buffer, each with where it starts in that tensor."""
        for name in self._held.get(owner, ()):
            _, first, shape = self.places[name]
            height, *rest = shape or (1,)
            start, stop, width = max(held.start, first), min(held.stop, first + math.prod(shape)), math.prod(rest)
            if start < stop:
                rule, rows = WeightRule(name, [name], dim=0, rows=height), (stop - start) // width
                yield Piece(name, None, 0, rank, 1, (rows, *rest), dtype, rule, first=(start - first) // width), start

    def _spelled(self, given: str, whole: Stored) -> Iterator[tuple[str, Stored]]:
        """Two names are the same tensor if transformers would load them into the same place."""
        if given in self.places:
            yield given, whole
        elif name := self._by_meaning.get(meaning := self._meaning(given)):
            yield name, whole
        elif (names := self._held.get(meaning[0])) and whole.shape == list(self._state[meaning[0]].shape):
            yield from ((name, _part(whole, self.places[name])) for name in names)  # it is fused as in the model
        elif not DERIVED.search(given):
            yield given, whole

    @cached_property
    def _by_meaning(self) -> dict[tuple[Any, ...], str]:
        return {self._meaning(name): name for name in (*self.places, self.output_layer)}

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        return self.family.model.state_dict()

    @cached_property
    def _transforms(self) -> tuple[list[Any], list[Any]]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        transforms = get_model_conversion_mapping(self.family.model)
        renamings, converters = (
            [one for one in transforms if isinstance(one, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        return renamings, converters

    def _meaning(self, name: str) -> tuple[Any, ...]:
        """Return the parameter that transformers loads this tensor into, and which part of it the tensor is."""
        from transformers.core_model_loading import rename_source_key

        prefix = self.family.model.base_model_prefix
        owner, part = rename_source_key(name, *self._transforms, prefix, self._state)
        if owner not in self._state and name in self._state:
            owner, part = name, None
        return owner, part, *re.findall(r"\.(\d+)(?=\.)", name if part else "")

    def unit(self, piece: Piece) -> str:
        return piece.name.replace(".q_a_proj.", ".kv_a_proj_with_mqa.")  # SGLang fuses the two only within a call

    def untrained(self, tensors: Mapping[str, Stored]) -> list[str]:
        """Return those that transformers ignores, such as the multi-token-prediction layers."""
        patterns = self.family.model._keys_to_ignore_on_load_unexpected or ()
        unknown = (name for name in tensors if name not in self.places and name != self.output_layer)
        return [name for name in unknown if any(re.search(one, self._meaning(name)[0]) for one in patterns)]

    def read(self, tensors: Mapping[str, Stored], piece: Piece) -> Tensor:
        if not self.places[piece.name].shape and not tensors[piece.name].shape:
            return tensors[piece.name].contiguous()[None]
        return super().read(tensors, piece)

    def hf_shapes(self, piece: Piece) -> dict[str, list[int]]:
        return {piece.name: list(self.places[piece.name].shape)}


def restore_router_biases(model: Any, checkpoint: HFCheckpoint) -> None:
    """Read again, in fp32, those that transformers has rounded as it loaded `model`."""
    rounded = {name for name, one in model.state_dict().items() if is_router_bias(name) and one.dtype != torch.float32}
    if rounded:
        converter = AutoConverter(AutoFamily(model.config))
        stored = converter.open(checkpoint)
        for name, place in converter.places.items():
            if place.owner in rounded:
                model.get_parameter_or_buffer(place.owner).data = stored[name].contiguous().to(torch.float32, copy=True)


def _part(whole: Stored, place: Place) -> Stored:
    start = place.start
    while len(whole.shape) > len(place.shape):
        row, start = divmod(start, math.prod(whole.shape[1:]))
        whole = whole.row(row)
    return whole.narrow(0, start // math.prod(place.shape[1:]), place.shape[0])
