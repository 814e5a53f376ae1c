"""Where each tensor of a checkpoint lies in a transformers model, which renames some and fuses each layer's experts."""

from typing import Any

import torch
from torch import Tensor


def checkpoint_slots(model: Any) -> dict[str, Tensor]:
    """Return views of the model's memory under the names that `save_pretrained` would write. Tied ones appear once."""
    from transformers.core_model_loading import revert_weight_conversion

    copies = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in copies}
    slots = revert_weight_conversion(model, {name: tensor for name, tensor in state.items() if tensor.ndim < 3})
    for name, fused in state.items():
        if fused.ndim == 3:  # transformers would split it into copies, so have it split the numbers of the rows
            rows = fused.flatten(0, 1)
            # Two columns, since transformers 5.19 squeezes every axis of size 1 when it splits the experts.
            numbers = torch.arange(len(rows)).view(*fused.shape[:2], 1).expand(-1, -1, 2)
            for part, held in revert_weight_conversion(model, {name: numbers}).items():
                slots[part] = rows[held.min() : held.max() + 1].view(*held.shape[:-1], -1)
    return slots
