"""A model under Megatron's pipeline schedule, DDP and distributed optimizer."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.backend.megatron import topology
from megatron_rl.backend.megatron.optimizer import Optimizer
from megatron_rl.backend.megatron.schedule import run_schedule
from megatron_rl.backend.offload import HostStore
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layout import check_layout
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.pieces import Piece, Slot
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.bridges.worker_options import check_options
from megatron_rl.checkpoint.boxes import Box, boxes
from megatron_rl.compat.megatron import free_gather_buffer
from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.model.attention.recurrent import check_recurrent_kernels
from megatron_rl.model.aux_loss import AuxLoss
from megatron_rl.model.head import OnOutput
from megatron_rl.model.lora import LoraAdapter
from megatron_rl.model.model import Model
from megatron_rl.model.options import check_moe_options, choose_layers
from megatron_rl.model.routing import RouterCounts, Routing
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import ParallelInfo, together


class MegatronBackend(Backend):
    slots: dict[Piece, list[Slot]]

    def __init__(self, pretrained: Pretrained, config: WorkerConfig, device: Device, kernels: KernelSet) -> None:
        super().__init__(pretrained, config, device, kernels)
        self._model = model = Model(self.family, config, device, kernels)
        self.slots, self.output_rows, self.shares_prefixes = model.slots, model.output_rows, model.shares_prefixes
        self._trained, self._has_gradient = self.slots, False

    @staticmethod
    def check(config: WorkerConfig, family: Family, device: Device) -> None:
        check_layout(config.parallel, family)
        check_options(config, family)
        check_moe_options(config, family)
        choose_layers(config, device.place.type)
        check_recurrent_kernels(family, device)

    @staticmethod
    def joined(config: WorkerConfig, device: Device, kernels: KernelSet) -> AbstractContextManager[ParallelInfo]:
        return topology.joined(config.parallel, device, kernels)

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self._model)

    @property
    def _trains(self) -> bool:
        return "_optimizer" in vars(self)

    def tensors(self) -> list[Tensor]:
        return list({id(slot.owner): slot.owner for places in self.slots.values() for slot in places}.values())

    def modules(self) -> list[torch.nn.Module]:
        return list(self._model.chunks)

    def add_adapter(self, peft: PeftTargets) -> LoraAdapter:
        adapter = LoraAdapter(self._model, self.pretrained, peft)
        self._trained = adapter.slots
        return adapter

    def forward(self, batch: RankBatch, on_output: OnOutput, *, replay: bool = False) -> None:
        routing = Routing(self._model, batch) if replay and batch.summary.has_routes else None
        run_schedule(self._model, batch, on_output, routing=routing)

    def record_routes(self, batch: RankBatch, on_output: OnOutput) -> list[Tensor]:
        run_schedule(self._model, batch, on_output, routing=(routing := Routing(self._model, batch, keep=True)))
        return routing.routes()

    def forward_backward(self, batch: RankBatch, on_output: OnOutput, *, last: bool) -> RouterCounts | None:
        model, optimizer, self._has_gradient = self._model, self._optimizer, True
        routing = Routing(model, batch) if self.family.experts else None
        aux_loss = AuxLoss(model, batch) if self.config.moe.aux_loss_coef else None
        with (
            optimizer.overlap.passes(len(batch.micro_batches), last=last) if optimizer.overlap else nullcontext(),
            aux_loss.installed() if aux_loss else nullcontext(),
        ):
            run_schedule(model, batch, on_output, wrapped=optimizer.wrapped, routing=routing)
        return routing.counts()._replace(aux_loss=aux_loss.total() if aux_loss else None) if routing else None

    def step(self, denominator: int, lr: float | None, other_norm: float) -> dict[str, float]:
        self._has_gradient = False
        return self._optimizer.step(denominator, lr, other_norm)

    def finish_step(self) -> None:
        if self._trains:
            self._optimizer.finish_step()

    def zero_grad(self) -> None:
        self._has_gradient = False
        if self._trains:
            self._optimizer.zero_grad()

    def reset_optimizer(self) -> None:
        self._optimizer.reset()

    def optimizer_chunks(self) -> tuple[list[Box], int]:
        optimizer, found = self._optimizer, list[Box]()  # building it has collectives, which `together` must not wrap
        with together():
            shards = {shard.parameter: shard for shard in optimizer.shards()}
        for piece, places in self._trained.items():
            for slot in places:
                if shard := shards.get(slot.owner):
                    start = shard.start - (slot.row or 0) * math.prod(piece.shape)
                    values = {kind: shard.state[kind] for kind in self.config.optimizer.moments}
                    values |= {} if piece.dtype == torch.float32 else {"master": shard.master}
                    for kind, flat in values.items():
                        found += boxes(kind, piece, flat, start)
        return found, optimizer.steps_done

    def resume(self, steps_done: int) -> None:
        self._optimizer.resume(steps_done)

    def offload(self, host: HostStore, *, keep_weights: bool) -> None:
        free_gather_buffer()
        weights = self.tensors() + [one for chunk in self._model.chunks for one in chunk.parameters()]
        if self._trains:
            host.park(self._optimizer.gradient_buffers(), are_zero=not self._has_gradient)
            kept = {tensor.untyped_storage() for tensor in weights}
            host.park([tensor for tensor in self._optimizer.tensors() if tensor.untyped_storage() not in kept])
        if not keep_weights:
            host.park(weights)
