"""Megatron's DDP and distributed optimizer around a model: fp32 gradients, and master weights sharded over DP and CP.

Gradients stay local until `step`, which reduces them once. When it returns, every rank holds the new weights.
With the option `overlap`, the reduction may begin earlier, and the new weights are whole only after `finish_step`.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from megatron_rl.backend.megatron.overlap import Overlap
from megatron_rl.backend.updates import clip_factor, learning_rate, torch_optimizer
from megatron_rl.compat.megatron import (
    OptimizerShard,
    leave_masters_to_inner_optimizer,
    optimizer_shards,
    quiet,
    replace_inner_optimizers,
)
from megatron_rl.model.model import Model


class Optimizer:
    """Build it after the weights are loaded: it takes its master copies from them."""

    def __init__(self, model: Model) -> None:
        self._config = config = model.config.optimizer
        self._scope = model.scope
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=config.overlap,
            bucket_size=config.bucket_size,
        )
        options = megatron_optimizer.OptimizerConfig(
            lr=config.lr,
            bf16=model.dtype == torch.bfloat16,
            params_dtype=model.dtype,
            use_distributed_optimizer=True,
        )
        if config.offload:
            leave_masters_to_inner_optimizer(options)
        with quiet(), self._scope(), torch.enable_grad():  # DDP hooks into the autograd graph
            self.wrapped = [DistributedDataParallel(model.megatron_config, ddp, chunk) for chunk in model.chunks]
            self._optimizer = megatron_optimizer.get_megatron_optimizer(options, self.wrapped)
            replace_inner_optimizers(self._optimizer, *torch_optimizer(config), offload=config.offload)
        trained = (one for chunk in model.chunks for one in chunk.parameters() if one.requires_grad)
        model.accumulate_into({parameter: vars(parameter)["main_grad"] for parameter in trained})
        self.overlap = Overlap(self.wrapped) if config.overlap else None
        self.reset()

    def reset(self) -> None:
        """Forget the moments, the schedule's position and any gradients. The master weights stay."""
        for shard in optimizer_shards(self._optimizer):
            shard.state.clear()
        self.steps_done = 0
        self.zero_grad()

    def shards(self) -> list[OptimizerShard]:
        """Return what this rank updates, with all its moments. Before the first step they are zeros."""
        shards = list(optimizer_shards(self._optimizer))
        for _, _, master, state in shards:
            if not state:
                state.update({name: torch.zeros_like(master) for name in self._config.moments})
                if self._config.name == "adamw":
                    state["step"] = master.new_zeros(())
        return shards

    def resume(self, steps_done: int) -> None:
        """Go on after the weights, the moments and the masters of bf16 weights have been overwritten."""
        self.steps_done = steps_done
        for parameter, start, master, state in self.shards():
            if parameter.dtype == torch.float32:  # an offloaded copy would bring the earlier weights back
                master.copy_(parameter.detach().view(-1)[start : start + len(master)])
            if "step" in state:  # every parameter takes part in every step
                state["step"].fill_(steps_done)

    def gradient_buffers(self) -> list[Tensor]:
        return [one.grad_data for chunk in self.wrapped for one in (*chunk.buffers, *chunk.expert_parallel_buffers)]

    def tensors(self) -> Iterator[Tensor]:
        """Yield the moments and the master weights. In fp32 the second may be views of the model's own."""
        for shard in optimizer_shards(self._optimizer):
            yield from (value for value in (shard.master, *shard.state.values()) if isinstance(value, Tensor))

    def finish_step(self) -> None:
        if self.overlap:
            with self._scope():
                self.overlap.finish_gathering()

    def zero_grad(self) -> None:
        with self._scope():
            if self.overlap:
                self.overlap.abandon_reductions()
            for chunk in self.wrapped:
                chunk.zero_grad_buffer()
            self._optimizer.zero_grad()

    @torch.no_grad()
    def step(self, denominator: int, lr: float | None, other_norm: float) -> dict[str, float]:
        """Apply the summed gradient over `denominator`, unless it is not finite."""
        lr = learning_rate(self._config, self.steps_done) if lr is None else lr
        scale = 1 / max(denominator, 1)
        with self._scope(), self.overlap.asynchronous() if self.overlap else nullcontext():
            finalize_model_grads(self.wrapped)
            for chunk in self.wrapped:
                chunk.scale_gradients(scale)
            self._optimizer.prepare_grads()
            norm = math.hypot(self._optimizer.get_grad_norm(), other_norm)  # over all ranks, so all decide alike
            if math.isfinite(norm):
                if (factor := clip_factor(self._config, norm)) != 1:
                    for chunk in self.wrapped:  # the optimizer's gradients are views of these buffers
                        chunk.scale_gradients(factor)
                for group in self._optimizer.param_groups:
                    group.update(lr=lr, weight_decay=self._config.weight_decay * group["wd_mult"])
                self._optimizer.step_with_ready_grads()
                self.steps_done += 1
        self.zero_grad()
        if self.overlap:
            with self._scope():
                self.overlap.start_gathering()
        return {"grad_norm": norm, "lr": lr, "skipped_step": float(not math.isfinite(norm))}
