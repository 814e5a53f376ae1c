"""peft can save tensors of the base with an adapter, and loads them over the base's own.

They may differ from the base by rounding alone, as they do when the adapter was trained in another dtype.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.bridges.peft_folder import MERGE_INSTEAD, weights_file
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.pieces import Slots
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.bridges.reader import CheckpointReader
from megatron_rl.errors import InputError
from megatron_rl.ranks import gather, together

_BF16_STEP, _LEAST_FP16 = 2**-7, 2**-24


def load_start(pretrained: Pretrained, slots: Slots, peft: PeftTargets) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the saved factors, if any, and an adapter's `rounded_base`. A collective."""
    with together():
        saved, of_base = peft.load()
        if peft.folder is not None:
            pretrained.checkpoint.inputs.add(peft.folder, "the adapter that this worker started from")
    return saved, _load_saved_base(pretrained, slots, peft.folder, of_base) if peft.folder and of_base else {}


def _load_saved_base(
    pretrained: Pretrained, slots: Slots, folder: Path, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """A collective. If the base has changed, rank 0 gets copies of `tensors`, which a saved adapter must keep."""
    converter, changed = pretrained.converter, False
    with together():
        stored = CheckpointReader([weights_file(folder)], None).tensors()
        named = {key.removeprefix("base_model.model.").replace(".base_layer", ""): stored[key] for key in tensors}
        saved, embedding, output_layer = converter.respell(named), converter.embedding, converter.output_layer
        if pretrained.base_is_tied and (last := saved.get(output_layer, saved.get(embedding))) is not None:
            saved |= {embedding: last, output_layer: last}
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
