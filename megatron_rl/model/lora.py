"""LoRA beside Megatron's parallel linear layers. Training never writes to the base weights.

A column-parallel layer has a copy of A and a part of B on each TP rank, and a row-parallel one the reverse. Only the
narrow product between the two factors is ever communicated. A router, and the gate of a shared expert, have a copy of
both on each rank. The embedding and the output layer count as column-parallel: B has a row for each token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel as tp
from torch import Tensor

from megatron_rl.bridges.peft_base import load_start
from megatron_rl.bridges.peft_format import PeftFormat
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.pieces import Piece, Slot
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.bridges.rules import WeightRule
from megatron_rl.errors import InputError
from megatron_rl.model.adapter import Adapter, Factors, Lora
from megatron_rl.model.model import Model
from megatron_rl.ranks import gather


class _Lora(Lora):
    scales: Tensor

    def __init__(self, a: Tensor, b: Tensor, scales: Tensor, dim: int | None, model: Model) -> None:
        super().__init__(a, b)
        self.register_buffer("scales", scales, persistent=False)
        self.dim, self.sequence_parallel = dim, model.sequence_parallel
        self.grouped_linear = model.kernels.grouped_linear

    def attach(self, layer: Any, rule: WeightRule, pad_id: int | None) -> None:
        layer.lora = self
        if rule.lora == "router":  # before the choice of experts, so replay and the balance loss see it
            layer.gating = partial(self._router_logits, layer.gating)
        elif rule.lora == "gate":  # Megatron's own gate has no module to hook into
            layer.use_shared_expert_gate = False
            layer.register_forward_hook(self._gate_shared_expert)
        elif rule.place == "embedding":
            layer.register_forward_hook(partial(self._after_embedding, pad_id))
        elif rule.place != "head":  # which asks for the factors itself
            layer.register_forward_hook(self._after_linear)

    def for_head(self) -> Factors | None:
        """Each shard of the vocabulary gives a part of A's gradient."""
        if not (factors := self.factors()):
            return None
        a, b = factors
        return tp.copy_to_tensor_model_parallel_region(a * self.scales, group=mpu.get_tensor_model_parallel_group()), b

    def _after_embedding(self, pad_id: int | None, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not (factors := self.factors()):
            return output
        (a, b), ids, group = factors, inputs[0], mpu.get_tensor_model_parallel_group()
        rows = ids - layer.vocab_start_index
        mine = (rows >= 0) & (rows < len(b))
        narrow = F.embedding(rows * mine, b) * mine[..., None]  # [1, tokens, rank]
        if pad_id is not None:  # peft never trains its row
            narrow = torch.where(ids[..., None] == pad_id, narrow.detach(), narrow)
        if self.sequence_parallel:
            narrow = tp.reduce_scatter_to_sequence_parallel_region(narrow.transpose(0, 1).contiguous(), group=group)
            a = tp.copy_to_tensor_model_parallel_region(a, group=group)
        else:
            narrow = tp.reduce_from_tensor_model_parallel_region(narrow, group=group)
        return output + narrow @ (a * self.scales)

    def _after_linear(self, layer: torch.nn.Module, inputs: tuple[Tensor, ...], output: tuple[Tensor, Any]) -> Any:
        return self._added(output[0], *inputs), output[1]

    def _router_logits(self, gating: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return self._added(gating(hidden), hidden)

    def _gate_shared_expert(self, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output * self._added(F.linear(inputs[0], layer.gate_weight), inputs[0]).sigmoid()

    def _added(self, output: Tensor, *inputs: Tensor) -> Tensor:
        if not (factors := self.factors()):
            return output
        a, b = factors
        return output + (self._of_experts if a.ndim == 3 else self._of_layer)(a, (b * self.scales).to(b.dtype), *inputs)

    def _of_layer(self, a: Tensor, b: Tensor, hidden: Tensor) -> Tensor:
        narrow, group = F.linear(hidden, a), mpu.get_tensor_model_parallel_group()
        if self.dim is not None and self.sequence_parallel:
            move = (tp.gather_from_sequence_parallel_region, tp.reduce_scatter_to_sequence_parallel_region)[self.dim]
            narrow = move(narrow, group=group)
        elif self.dim is not None:
            move = (tp.copy_to_tensor_model_parallel_region, tp.reduce_from_tensor_model_parallel_region)[self.dim]
            narrow = move(narrow, group=group)
        return F.linear(narrow, b)

    def _of_experts(self, a: Tensor, b: Tensor, tokens: Tensor, ends: Tensor) -> Tensor:
        """The dispatcher adds up the expert-TP ranks' outputs. So each copy of a factor gets part of its gradient."""
        group = mpu.get_expert_tensor_parallel_group()
        if self.dim == 0:
            a = tp.copy_to_tensor_model_parallel_region(a, group=group)
        else:
            b = tp.copy_to_tensor_model_parallel_region(b, group=group)
        return self.grouped_linear(self.grouped_linear(tokens, a, ends), b, ends)


class LoraAdapter(Adapter):
    """It freezes a model and adds the factors. Building one is a collective, before the optimizer."""

    slots: dict[Piece, list[Slot]]
    format: PeftFormat

    def __init__(self, model: Model, pretrained: Pretrained, peft: PeftTargets) -> None:
        self._model, self.format = model, PeftFormat(peft, pretrained.converter.rules)
        layers: dict[torch.nn.Module, list[Piece]] = {}
        for piece, (slot, *_) in model.slots.items():
            if any(self.format.targets(piece)):
                layers.setdefault(slot.module, []).append(piece)
        placed = gather({name for pieces in layers.values() for name in self.format.target_names(pieces[0])})
        if left := sorted(set(peft.targets).difference(*placed)):
            raise InputError(
                f"LoRA is supported on linear layers, experts and the embedding, but {left[0]} is a target."
            )
        saved, self.rounded_base = load_start(pretrained, model.slots, peft)
        self.is_loaded = bool(saved) or not peft.config.init_lora_weights

        for chunk in model.chunks:
            chunk.requires_grad_(False)
        self._loras = [self._attach(layer, pieces, saved) for layer, pieces in layers.items()]
        self.slots = {piece: places for piece, places in model.find_slots().items() if piece not in model.slots}

    def _attach(self, layer: torch.nn.Module, pieces: list[Piece], saved: dict[str, Tensor]) -> _Lora:
        model, first = self._model, pieces[0]
        starts = zip(*(self.format.start(piece, saved) for piece in pieces), strict=True)
        a, b = (each[0] if first.expert is None else torch.stack(each) for each in starts)
        a, b = (factor.to(model.dtype, copy=True).contiguous() for factor in (a, b))
        lora = _Lora(a, b, self.format.scales(first), first.dim, model)
        lora.attach(layer, first.rule, self.format.peft.pad_id)
        return lora.to(model.device.place)

    def merged(self, piece: Piece) -> Tensor:
        slot = self._model.slots[piece][0]
        if (lora := getattr(slot.module, "lora", None)) is None or not piece.rule.lora:
            return slot.data
        a, b = (factor.data if slot.row is None else factor.data[slot.row] for factor in (lora.a, lora.b))
        return slot.data.to(torch.float32, copy=True).addmm_(b.float() * lora.scales, a.float()).to(piece.dtype)
