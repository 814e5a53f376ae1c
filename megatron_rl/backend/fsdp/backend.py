"""Any transformers model, with its weights, gradients and optimizer sharded over the DP ranks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.backend.fsdp.lora import ShardedLora
from megatron_rl.backend.fsdp.model import ShardedModel
from megatron_rl.backend.fsdp.optimizer import Optimizer
from megatron_rl.backend.fsdp.packed import Recipe
from megatron_rl.backend.fsdp.probe import longest_sample, probe
from megatron_rl.backend.fsdp.rows import cut_for_rows
from megatron_rl.backend.fsdp.shards import Shard, local
from megatron_rl.backend.offload import HostStore
from megatron_rl.backend.world import joined_world
from megatron_rl.bridges.auto_convert import AutoConverter
from megatron_rl.bridges.auto_family import AutoFamily, is_exempt_from_decay
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.pieces import Piece
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.checkpoint.boxes import Box, boxes
from megatron_rl.compat.grouped_experts import mended_experts
from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device
from megatron_rl.errors import InputError, WorkerError
from megatron_rl.kernels.sets import KernelSet, choose_kernels
from megatron_rl.model.head import OnOutput
from megatron_rl.packing.pack import build_pack
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import ParallelInfo, on_first_rank


class FSDPBackend(Backend):
    """Args:
    recipes: Those that the worker's probes have found, by the model's config. Only its first model, which is the one
        that it trains, is given none.
    """

    slots: dict[Piece, list[Shard]]

    def __init__(
        self,
        pretrained: Pretrained,
        config: WorkerConfig,
        device: Device,
        kernels: KernelSet,
        recipes: dict[str, Recipe] | None = None,
    ) -> None:
        super().__init__(pretrained, config, device, kernels)
        converter, trains = cast(AutoConverter, pretrained.converter), recipes is None and config.lora is None
        self._recipes = recipes or {}
        recipe = self._recipe(converter.family)
        self._model = ShardedModel(converter, recipe, config, device, kernels, trains=trains)
        self.slots = self._trained = self._model.find_slots()
        self.output_rows, self._is_packed = range(self.family.hf.vocab_size), recipe.form == "packed"
        self.shares_prefixes = self._is_packed and kernels.shares_prefixes
        self.longest_sample, self._was_interrupted = longest_sample(converter.family), False
        self._tensors = [*self._model.hf.parameters(), *self._model.hf.buffers()]

    @staticmethod
    def check(config: WorkerConfig, family: Family, device: Device) -> None:
        """The config has refused the options of Megatron, and every model fits every number of ranks."""

    @staticmethod
    @contextmanager
    def joined(config: WorkerConfig, device: Device, kernels: KernelSet) -> Iterator[ParallelInfo]:
        with joined_world(config.parallel, device):
            rank, size = dist.get_rank(), dist.get_world_size()
            alone = {f"{axis}_{what}": n for axis in ("tp", "pp", "cp", "ep") for what, n in (("rank", 0), ("size", 1))}
            yield ParallelInfo(rank=rank, world_size=size, dp_rank=rank, dp_size=size, **alone)

    def _recipe(self, family: AutoFamily) -> Recipe:
        if (key := family.whole_config.to_json_string()) not in self._recipes:
            recipe, failures = on_first_rank(lambda: probe(family, self.device, self.config.packing.max_tokens))
            if failures and dist.get_rank() == 0:
                memory = ", and its own attention may take memory quadratic in a sample's length" * ("rows" in failures)
                warnings.warn(
                    f"{family.architecture} cannot be packed: {failures['packed']}. Each sample therefore runs as a "
                    f"padded row, with no shared prefixes{memory}.",
                    stacklevel=1,
                )
            self._recipes[key] = recipe
        return self._recipes[key]

    def another(self, pretrained: Pretrained, config: WorkerConfig) -> Backend:
        kernels = choose_kernels(self.device.place, true_on_policy=config.needs_exact_kernels)
        return FSDPBackend(pretrained, config, self.device, kernels, self._recipes)

    def logit_transform(self, family: Family) -> tuple[float, float]:
        return self._recipe(cast(AutoFamily, family))[1:]

    @cached_property
    def _optimizer(self) -> Optimizer:
        exempt = {one for name, one in self._model.hf.named_parameters() if is_exempt_from_decay(name)}
        return Optimizer(self._weights, exempt, self.config.optimizer, self.device)

    @property
    def _weights(self) -> list[Tensor]:
        return [one for one in (*self._tensors, *self._model.loras.parameters()) if one.requires_grad]

    def tensors(self) -> list[Tensor]:
        return list(map(local, self._tensors))

    def modules(self) -> list[torch.nn.Module]:
        return [self._model]

    def add_adapter(self, peft: PeftTargets) -> ShardedLora:
        adapter = ShardedLora(self._model, self.slots, self.pretrained, peft, self.device.place)
        self._trained = adapter.slots
        return adapter

    def forward(self, batch: RankBatch, on_output: OnOutput, *, replay: bool = False) -> None:
        self._run(batch, on_output, backward=False)

    def record_routes(self, batch: RankBatch, on_output: OnOutput) -> list[Tensor]:
        raise InputError("backend='fsdp' does not support routing replay. Use backend='megatron' for that.")

    def forward_backward(self, batch: RankBatch, on_output: OnOutput, *, last: bool) -> None:
        self._run(batch, on_output, backward=True)

    def _run(self, batch: RankBatch, on_output: OnOutput, *, backward: bool) -> None:
        """Every rank runs equally many micro-batches, which FSDP's collectives depend on."""
        self.finish_step()
        if self._was_interrupted:
            raise WorkerError(
                f"In torch {torch.__version__}, FSDP cannot run after a failed pass. The weights are intact, so save a "
                "checkpoint, and resume from it in a new worker."
            )
        batch = batch if self._is_packed else cut_for_rows(batch, self.config.packing.max_tokens)
        share = self.config.packing.share_prefixes and self.shares_prefixes
        self._was_interrupted = True
        with torch.set_grad_enabled(backward), mended_experts(self.kernels):
            for members in batch.micro_batches:
                pack = build_pack([batch[at] for at in members], share=share, read_all=batch.summary.read_all)
                total = self._model(members, pack, on_output)
                if backward:
                    total.backward()
        self._model.units[-1].reshard()  # without a backward pass the root stays whole, and would miss the next update
        self._was_interrupted = False

    def step(self, denominator: int, lr: float | None, other_norm: float) -> dict[str, float]:
        outcome = self._optimizer.step(denominator, lr, other_norm)
        self.zero_grad()
        return outcome

    def finish_step(self) -> None:
        """A step leaves nothing to wait for. But a failed pass may have left layers whole, with gradients."""
        if self._was_interrupted and hasattr(root := self._model.units[-1], "reset_iter_state"):  # torch 2.11 lacks it
            for whole in set(self._model.parameters()).difference(self._weights):
                whole.grad = None
            root.reset_iter_state()
            self._was_interrupted = False

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def reset_optimizer(self) -> None:
        self._optimizer.reset()

    def optimizer_chunks(self) -> tuple[list[Box], int]:
        """The master weights are the slots themselves."""
        found: list[Box] = []
        for piece, (slot,) in self._trained.items():
            for kind, moment in self._optimizer.moments.get(slot.owner, {}).items():
                found += boxes(kind, piece, slot.within(moment).view(-1), 0)
        return found, self._optimizer.steps_done

    def resume(self, steps_done: int) -> None:
        self._optimizer.steps_done = steps_done

    def offload(self, host: HostStore, *, keep_weights: bool) -> None:
        host.park([local(weight.grad) for weight in self._weights if weight.grad is not None])
        host.park(self._optimizer.tensors() if "_optimizer" in vars(self) else ())
        if not keep_weights:
            host.park([*self.tensors(), *self._model.loras.parameters()])
