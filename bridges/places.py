"""Where each tensor of a checkpoint lies in transformers' own model, which renames some and fuses the experts."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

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
        return auto_class(config).from_config(copy.deepcopy(config), dtype=dtype)


def layer_stacks(model: Any) -> list[nn.ModuleList]:
    """Return the outermost lists of the blocks that transformers names as its layers."""
    kinds = {kind for module in model.modules() for kind in getattr(module, "_no_split_modules", None) or ()}

    def within(module: nn.Module) -> list[nn.ModuleList]:
        if isinstance(module, nn.ModuleList) and any(type(one).__name__ in kinds for one in module):
            return [module]
        return [stack for child in module.children() for stack in within(child)]

    return within(model)


def checkpoint_places(model: Any) -> dict[str, Place]:
    """Return the places by the names that `save_pretrained` would write. A tied tensor appears once."""
    from transformers.core_model_loading import revert_weight_conversion

    copies = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if name not in copies}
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


def checkpoint_slots(model: Any) -> dict[str, Tensor]:
    """Return `checkpoint_places` as views of the model's memory."""
    state = model.state_dict()
    return {name: _part(state[owner], start, shape) for name, (owner, start, shape) in checkpoint_places(model).items()}


def _part(whole: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    return whole if whole.shape == shape else whole.view(-1).narrow(0, start, math.prod(shape)).view(shape)


def _rearranged(name: str) -> InputError:
    return InputError(f"This model is not supported: transformers reorders or splits {name} as it loads it.")
