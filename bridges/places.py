"""Where each tensor of a checkpoint lies in transformers' own model, which renames some and fuses the experts."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_rl.bridges.form import Form
from megatron_rl.bridges.latent_norms import set_latent_epsilon
from megatron_rl.errors import InputError

_COLUMNS = 4  # enough to show whether transformers reorders a tensor's last axis


class Place(NamedTuple):
    """The checkpoint's tensor is the run of the flattened parameter or buffer `owner` that begins at `start`."""

    owner: str
    start: int
    shape: tuple[int, ...]


def auto_class(config: Any) -> Any:
    """A multimodal model keeps its other towers, so that its weights have the names that the checkpoint has."""
    import transformers

    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def meta_model(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Return transformers' model, with shapes and no memory."""
    with torch.device("meta"):
        model = auto_class(config).from_config(copy.deepcopy(config), dtype=dtype)
    set_latent_epsilon(model)
    return model


def layer_stacks(model: Any) -> list[nn.ModuleList]:
    """Return the outermost lists of the blocks that transformers names as its layers."""
    kinds = {kind for module in model.modules() for kind in getattr(module, "_no_split_modules", None) or ()}

    def within(module: nn.Module) -> list[nn.ModuleList]:
        if isinstance(module, nn.ModuleList) and any(type(one).__name__ in kinds for one in module):
            return [module]
        return [stack for child in module.children() for stack in within(child)]

    return within(model)


def checkpoint_places(model: Any, skips: Callable[[str], bool] = lambda owner: False) -> dict[str, Place]:
    """Return the places by the names that `save_pretrained` would write. A tied tensor appears once."""
    from transformers.core_model_loading import revert_weight_conversion

    copies = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if not (name in copies or skips(name))}
    plain = {name: torch.empty(shape, device="meta") for name, shape in shapes.items() if len(shape) < 3}
    owners = {tensor.untyped_storage(): name for name, tensor in plain.items()}
    places = {}
    for name, view in revert_weight_conversion(model, plain).items():
        if view.untyped_storage() not in owners or not view.is_contiguous():
            raise _rearranged(name)
        places[name] = Place(owners[view.untyped_storage()], view.storage_offset(), tuple(view.shape))
    for owner, shape in shapes.items():
        if len(shape) >= 3:  # transformers would split it into copies, so have it split a narrow tensor of numbers
            numbers = torch.arange(shape[:-1].numel() * _COLUMNS).view(*shape[:-1], _COLUMNS)
            for name, held in revert_weight_conversion(model, {owner: numbers}).items():
                first = int(held.min())
                if held.shape[-1] != _COLUMNS or not held.flatten().equal(torch.arange(first, first + held.numel())):
                    raise _rearranged(name)
                places[name] = Place(owner, first // _COLUMNS * shape[-1], (*held.shape[:-1], shape[-1]))
    return places


class UpdateSlots:
    """Where the tensors of one weight update go in a model's memory. Each place is filled once.

    Args:
        form: That of the model's family, if it has one. Then towers are left alone, and experts may come stacked.
    """

    def __init__(self, model: Any, form: Form | None) -> None:
        self._form, state = form, model.state_dict()
        places = checkpoint_places(model, self._is_outside)
        self._open = {self._name(name): _part(state[one.owner], one.start, one.shape) for name, one in places.items()}
        self._stacks: dict[str, tuple[Tensor, list[str]]] = {}
        for name, place in places.items():
            if form and state[place.owner].shape != place.shape:
                stack = self._stacks.setdefault(form.from_modules(place.owner), (state[place.owner], []))
                stack[1].append(self._name(name))

    def add(self, name: str, slot: Tensor) -> None:
        self._open[self._name(name)] = slot

    def fill(self, given: str, tensor: Tensor) -> None:
        if self._is_outside(name := self._name(given)):
            return
        slot, parts = self._stacks.get(name, (self._open.get(name), [name]))
        if slot is None or slot.shape != tensor.shape or not all(part in self._open for part in parts):
            raise InputError(f"The engine's model has no place left for {given} of shape {list(tensor.shape)}.")
        slot.copy_(tensor)
        for part in parts:
            del self._open[part]

    def unfilled(self) -> list[str]:
        return list(self._open)

    def _name(self, name: str) -> str:
        return self._form.respell(name) if self._form else name

    def _is_outside(self, name: str) -> bool:
        return self._form is not None and self._form.is_outside(name)


def _part(whole: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    return whole if whole.shape == shape else whole.view(-1).narrow(0, start, math.prod(shape)).view(shape)


def _rearranged(name: str) -> InputError:
    return InputError(f"This model is not supported: transformers reorders or splits {name} as it loads it.")
