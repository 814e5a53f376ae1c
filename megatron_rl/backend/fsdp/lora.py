"""LoRA on transformers' own modules. Each rank has the factors whole and in fp32. The base never changes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_rl.backend.fsdp.attention import recomputed
from megatron_rl.backend.fsdp.model import ShardedModel
from megatron_rl.backend.fsdp.shards import Shard
from megatron_rl.bridges.peft_base import load_start
from megatron_rl.bridges.peft_format import WholeFactors
from megatron_rl.bridges.peft_targets import PeftTargets, Target
from megatron_rl.bridges.pieces import Piece
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.errors import InputError
from megatron_rl.model.adapter import Adapter, Factors, Lora


class _Lora(Lora):
    """A is `[experts, rank, inputs]` and B is `[experts, outputs, rank]`. A plain matrix counts as one expert."""

    def __init__(self, factors: Factors, target: Target, dtype: torch.dtype) -> None:
        super().__init__(*(factor.to(dtype).float() for factor in factors))
        self.target, self._dtype = target, dtype

    def factors(self) -> tuple[Tensor, ...]:
        """Rounded as a saved adapter has them."""
        return tuple(one.to(self._dtype) for one in super().factors())

    def for_head(self) -> Factors | None:
        factors = self.factors()
        return (factors[0][0] * self.target.scale, factors[1][0]) if factors else None

    def sides(self) -> Factors:
        """Return the factors so that their product is laid out as the weight is."""
        a, b = self.factors()
        return (a.mT, b.mT) if self.target.is_transposed else (b, a)

    def after_linear(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if (factors := self.for_head()) is None:
            return output
        return output + F.linear(F.linear(inputs[0], factors[0]), factors[1])

    def changed(self, weight: Tensor, pad_id: int | None) -> Tensor:
        left, right = (side.to(weight.dtype) for side in self.sides())
        if pad_id is not None:  # peft never trains its row of the one factor, but it does train the other on that token
            left = torch.where(torch.arange(len(weight), device=weight.device)[:, None] == pad_id, left.detach(), left)
        matrices = weight.view(len(left), left.shape[1], -1)
        return torch.baddbmm(matrices, left, right, alpha=self.target.scale).view_as(weight)


def _on_copies(
    module: nn.Module, loras: dict[str, _Lora], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a module that is no plain linear layer on changed copies of its weights. They are whole, so none is kept."""

    def run(*args: Any, **kwargs: Any) -> Any:
        own = vars(module)  # an entry here hides the parameter of its name
        before, pad_id = dict(own), own.get("padding_idx")
        own |= {leaf: lora.changed(getattr(module, leaf), pad_id) for leaf, lora in loras.items()}
        own |= {} if pad_id is None else {"padding_idx": None}
        try:
            return forward(*args, **kwargs)
        finally:
            own.clear()
            own |= before

    is_off = any(lora.stand_in == () for lora in loras.values())
    return forward(*args, **kwargs) if is_off else recomputed(run, *args, **kwargs)


class ShardedLora(Adapter):
    """For a model whose weights are frozen. Building one is a collective."""

    format: WholeFactors

    def __init__(
        self,
        model: ShardedModel,
        base: Mapping[Piece, list[Shard]],
        pretrained: Pretrained,
        peft: PeftTargets,
        place: torch.device,
    ) -> None:
        self._base, self.format = base, WholeFactors(peft)
        modules = {name: model.hf.get_submodule(name.rpartition(".")[0]) for name in peft.targets}
        if others := [name for name, module in modules.items() if isinstance(module, nn.modules.conv._ConvNd)]:
            raise InputError(
                f"LoRA is supported on linear layers, experts and the embedding, but {others[0]} is a target."
            )
        saved, self.rounded_base = load_start(pretrained, base, peft)
        self.is_loaded = bool(saved) or not peft.config.init_lora_weights
        self._by_weight: dict[Tensor, _Lora] = {}
        self.slots: dict[Piece, list[Shard]] = {}
        copied: dict[nn.Module, dict[str, _Lora]] = defaultdict(dict)
        for name, target in peft.targets.items():
            module, lora = modules[name], _Lora(self.format.start(name, saved), target, pretrained.dtype).to(place)
            model.loras.append(lora)
            self._by_weight[model.hf.get_parameter(name)] = lora
            if module is model.hf.get_output_embeddings():
                model.head_lora = lora.for_head
            elif type(module).forward is nn.Linear.forward and module.weight.dtype == pretrained.dtype:
                module.register_forward_hook(lora.after_linear)
            else:
                copied[module][name.rpartition(".")[2]] = lora
            for piece, factor in zip(self.format.pieces(name, pretrained.dtype), (lora.a, lora.b), strict=True):
                self.slots[piece] = [Shard(factor, 0, piece.shape)]
        for module, loras in copied.items():
            module.forward = partial(_on_copies, module, loras, module.forward)
        self._loras = list(self._by_weight.values())

    @torch.no_grad()
    def merged(self, piece: Piece) -> Tensor:
        """A piece is some rows of one matrix, or the whole matrices of some experts."""
        (slot,) = self._base[piece]
        if (lora := self._by_weight.get(slot.owner)) is None:
            return slot.data
        left, right = lora.sides()
        height, width = left.shape[1], right.shape[2]
        (first, top), rows = divmod(slot.start // width, height), math.prod(piece.shape) // width
        experts = slice(first, first + max(1, rows // height))
        change = left[experts, top : top + rows].float() @ right[experts].float()
        return torch.add(slot.data.float(), change.view(piece.shape), alpha=lora.target.scale).to(piece.dtype)
