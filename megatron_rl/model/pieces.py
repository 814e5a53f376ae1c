"""Name this rank's weights by their place in the whole model, the same way in every layout and layer spec."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core import parallel_state as mpu
from torch import Tensor

from megatron_rl.bridges.names import EMBEDDING, OUTPUT_LAYER
from megatron_rl.bridges.pieces import Piece, Slot

_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj))\.(weight|bias|lora\.b)$"
)
_BY_COLUMNS = re.compile(r"linear_(proj|fc2)\.(weight|lora\.a)$")
_FUSED_NORMS = {  # Transformer Engine keeps a norm inside the linear layer that follows it
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}


def name_in_layer(name: str) -> tuple[str, int | None]:
    """Return the name that every layer spec shares, and the local expert if the parameter is a single expert's."""
    if match := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(.+)", name):
        return f"mlp.experts.{match[2]}", int(match[1])
    if match := re.fullmatch(r"(mlp\.experts\..+\.weight)(\d+)", name):
        return match[1], int(match[2])
    return _FUSED_NORMS.get(name, name), None


def find_pieces(chunks: Sequence[Any], *, tied: bool) -> dict[Piece, list[Slot]]:
    """Return every parameter, and the routers' expert biases. A piece has several slots if several chunks hold it."""
    found: dict[Piece, list[Slot]] = {}
    for chunk in chunks:
        for path, module in chunk.named_modules():
            biases = [(leaf, tensor) for leaf, tensor in module.named_buffers(recurse=False) if leaf == "expert_bias"]
            for leaf, owner in [*module.named_parameters(recurse=False), *biases]:
                for name, expert, row in _names(chunk, f"{path}.{leaf}"):
                    slot = Slot(module, owner, row)
                    name = EMBEDDING if tied and name == OUTPUT_LAYER else name
                    found.setdefault(_piece(name, expert, slot.data), []).append(slot)
    return found


def _names(chunk: Any, name: str) -> Iterator[tuple[str, int | None, int | None]]:
    if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)):
        yield name, None, None
        return
    layer, (rest, local) = chunk.decoder.layers[int(match[1])], name_in_layer(match[2])
    name = f"decoder.layers.{layer.layer_number - 1}.{rest}"
    if not rest.startswith("mlp.experts."):
        yield name, None, None
    elif local is not None:
        yield name, layer.mlp.local_expert_indices[local], None
    else:
        yield from ((name, expert, row) for row, expert in enumerate(layer.mlp.local_expert_indices))


def _piece(name: str, expert: int | None, data: Tensor) -> Piece:
    dim = 0 if _BY_ROWS.search(name) else 1 if _BY_COLUMNS.search(name) else None
    group = mpu.get_tensor_model_parallel_group() if expert is None else mpu.get_expert_tensor_parallel_group()
    index, count = (0, 1) if dim is None else (group.rank(), group.size())
    return Piece(name, expert, dim, index, count, tuple(data.shape), data.dtype)
