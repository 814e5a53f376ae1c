"""peft can save tensors of the base with an adapter, and loads them over the base's own.

They may differ from the base by rounding alone, as they do when the adapter was trained in another dtype.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.bridges.names import HF_EMBEDDING, HF_OUTPUT_LAYER
from megatron_rl.bridges.peft_folder import MERGE_INSTEAD, weights_file
from megatron_rl.bridges.pieces import Piece, Slot
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.bridges.reader import CheckpointReader
from megatron_rl.bridges.spellings import respell
from megatron_rl.errors import InputError
from megatron_rl.ranks import gather, together

_BF16_STEP, _LEAST_FP16 = 2**-7, 2**-24


def load_saved_base(
    pretrained: Pretrained, slots: Mapping[Piece, list[Slot]], folder: Path, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """A collective. If the base has changed, rank 0 gets copies of `tensors`, which a saved adapter must keep."""
    converter, changed = pretrained.converter, False
    with together():
        stored = CheckpointReader([weights_file(folder)], None).tensors()
        named = {key.removeprefix("base_model.model.").replace(".base_layer", ""): stored[key] for key in tensors}
        saved = respell(named, pretrained.family, converter.rules)
        if pretrained.base_is_tied and (last := saved.get(HF_OUTPUT_LAYER, saved.get(HF_EMBEDDING))) is not None:
            saved |= {HF_EMBEDDING: last, HF_OUTPUT_LAYER: last}
        both = pretrained.stored() | saved
        for piece, places in slots.items():
            if not (shapes := {name: shape for name, shape in converter.hf_shapes(piece).items() if name in saved}):
                continue
            fits = all(saved[name].shape == shape for name, shape in shapes.items())
            ours = places[0].data.cpu()
            theirs = converter.read(both, piece).to(piece.dtype) if fits else None
            if theirs is None or not torch.allclose(theirs, ours, rtol=_BF16_STEP, atol=_LEAST_FP16):
                raise InputError(
                    f"{folder} holds {' and '.join(shapes)}, which is not a LoRA factor or a copy of the base's. "
                    f"{MERGE_INSTEAD}"
                )
            changed |= not torch.equal(theirs, ours)
            for slot in places:
                slot.data.copy_(theirs)
    keep = any(gather(changed)) and dist.get_rank() == 0
    return {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items() if keep}
