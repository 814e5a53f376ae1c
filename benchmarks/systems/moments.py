"""Read AdamW's first moments from a Megatron model on one rank."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.registry import read_family
from megatron_rl.compat.megatron import OptimizerShard
from megatron_rl.model.pieces import find_pieces


def named_moments(model: str, chunks: Sequence[torch.nn.Module], shards: Iterable[OptimizerShard]) -> dict[str, Tensor]:
    family = read_family(model, "lm")
    moments = {shard.parameter: shard.state["exp_avg"].view(shard.parameter.shape) for shard in shards}
    parts = {
        piece: moments[slot.owner] if slot.row is None else moments[slot.owner][slot.row]
        for piece, (slot, *_) in find_pieces(chunks, family).items()
    }
    return Converter(family).to_hf(parts)
