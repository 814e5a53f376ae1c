"""One transformers model under `fully_shard`: each layer is a unit, and the root holds the embedding and the head.

The shards of a weight that is trained are its fp32 master copy. Every micro-batch's gradient is summed over the ranks
in fp32, and nothing divides it. A scalar, and a weight that transformers keeps in fp32, are whole on each rank.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from megatron_rl.backend.fsdp.attention import recomputed
from megatron_rl.backend.fsdp.packed import (
    Packed,
    Recipe,
    build_model,
    replace_parameters,
    separate_layers,
)
from megatron_rl.backend.fsdp.shards import Shard, held
from megatron_rl.bridges.auto_convert import AutoConverter
from megatron_rl.bridges.pieces import Piece
from megatron_rl.bridges.places import layer_stacks
from megatron_rl.compat.exact_transformers import use_exact_layers
from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.model.head import OnOutput, TrainedRows, ValueHead, run_head
from megatron_rl.packing.pack import Pack


class ShardedModel(nn.Module):
    """Its weights have no values yet.

    Attributes:
        hf: transformers' model.
        units: The modules that gather their weights together, with this one last.
        loras: An adapter's factors, by the name of the parameter that they change.
    """

    def __init__(
        self,
        converter: AutoConverter,
        recipe: Recipe,
        config: WorkerConfig,
        device: Device,
        kernels: KernelSet,
        *,
        trains: bool,
    ) -> None:
        super().__init__()
        self._recipe, self._config, self._device, self._kernels = recipe, config, device, kernels
        self._converter, self._dtype = converter, getattr(torch, config.model.dtype)
        self.hf = hf = build_model(converter.family, self._dtype, device)
        self.loras = nn.ModuleList()
        self.head_lora: Any = None
        if config.model.head == "value":
            layer = hf.get_output_embeddings()
            del layer.weight
            layer.weight, layer.bias = torch.empty(0, dtype=self._dtype), None  # some models ask for its dtype
            hf.score = ValueHead(converter.family.head_width, self._dtype)
        replace_parameters(hf, partial(self._new_parameter, trains))
        if kernels.exact:
            use_exact_layers(hf, kernels)
        self._packed = Packed(hf, recipe.form, device, kernels, config.packing.max_tokens)
        if config.model.recompute == "full":  # transformers' own switch works only in training mode
            for layer in (layer for stack in layer_stacks(hf) for layer in stack):
                layer.forward = partial(recomputed, layer.forward)
        self.units: list[Any] = [*separate_layers(hf), self]
        self._shard()

    def _new_parameter(self, trains: bool, name: str, old: nn.Parameter) -> nn.Parameter:
        is_head = self._config.model.head == "value" and any(old is one for one in self.hf.score.parameters())
        trains = trains and old.requires_grad and (is_head or self._converter.family.is_trained(name))
        is_whole = self._converter.family.is_whole(name, old)
        dtype = old.dtype if not old.is_floating_point() else torch.float32 if trains or is_whole else self._dtype
        return nn.Parameter(
            torch.empty(old.shape, dtype=dtype, device=self._device.place if is_whole else "meta"), trains
        )

    def _shard(self) -> None:
        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), self._device.place.type)
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        whole = {weight for weight in self.parameters() if not weight.is_meta}
        for unit in self.units:
            before = {
                name for name, weight in unit.named_parameters() if weight.is_meta and not isinstance(weight, DTensor)
            }
            fully_shard(unit, mesh=mesh, mp_policy=precision, ignored_params=whole)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            trained = [name for name in before if unit.get_parameter(name).requires_grad]
            if unit is self:
                self._trained_in_root = trained
            elif trained:
                unit.register_forward_pre_hook(partial(_before_layer, trained), with_kwargs=True)
        self._apply(lambda one: torch.empty_like(one, device=self._device.place) if one.is_meta else one)

    def find_slots(self) -> dict[Piece, list[Shard]]:
        slots = {}
        for name, owner in (*self.hf.named_parameters(), *self.hf.named_buffers()):
            is_sharded = isinstance(owner, DTensor)
            dtype = self._dtype if is_sharded and owner.is_floating_point() else owner.dtype
            for piece, start in self._converter.pieces(name, held(owner), dist.get_rank() * is_sharded, dtype):
                slots[piece] = [Shard(owner, start, piece.shape)]
        return slots

    def forward(self, members: list[int], pack: Pack, on_output: OnOutput) -> Tensor:
        """The loss runs in here, where the output layer is whole. Return the scalar to go backward from."""
        hidden, is_critic = self._packed.hidden(pack), self._config.model.head == "value"
        hidden = hidden if is_critic or self._recipe.scale == 1 else hidden * self._recipe.scale
        rows = TrainedRows(members, pack, hidden.to(self._dtype), self._device)
        total = self.hf.score(rows, on_output) if is_critic else run_head(rows, on_output, self._head)
        if torch.is_grad_enabled():
            # With LoRA on the head alone, filler has no gradient. It must still join its peers' backward collectives.
            total.requires_grad_()
            total.register_hook(partial(_fill_gradients, list(map(self.get_parameter, self._trained_in_root))))
        return total

    def _head(self) -> Head:
        layer, config = self.hf.get_output_embeddings(), self._config
        return Head(
            weight=layer.weight,
            bias=None if layer.bias is None else layer.bias * self._recipe.scale,
            cap=self._recipe.cap,
            lora=self.head_lora and self.head_lora(),
            vocab_size=len(layer.weight),
            temperature=config.temperature,
            chunk_tokens=max(1, config.packing.chunk_logits(self._device.place.type) // len(layer.weight)),
            kernels=self._kernels,
        )


def _before_layer(trained: Sequence[str], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook on the layer's input runs just before FSDP reduces the layer's gradients."""
    for value in (*args, *kwargs.values()):
        if torch.is_tensor(value) and value.requires_grad:
            value.register_hook(partial(_fill_gradients, list(map(layer.get_parameter, trained))))
            return


def _fill_gradients(weights: Sequence[Tensor], unused: Tensor) -> None:
    """FSDP leaves out a weight without a gradient, such as an idle expert. The ranks' messages would then differ."""
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
