"""torch's optimizer on this rank's fp32 shards. Weights that every rank has whole get their gradients summed here."""

import math
from collections import defaultdict
from collections.abc import Sequence, Set

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from megatron_rl.backend.fsdp.shards import local
from megatron_rl.backend.updates import clip_factor, learning_rate, torch_optimizer
from megatron_rl.config import OptimizerConfig
from megatron_rl.device import Device


class Optimizer:
    """Attributes:
    moments: By weight and then by torch's name. With `offload` they are in host memory between steps.
    """

    def __init__(self, weights: Sequence[Tensor], exempt: Set[Tensor], config: OptimizerConfig, device: Device) -> None:
        self._exempt = exempt  # from weight decay, as vectors are
        self.weights, self._config, self._device, self.steps_done = weights, config, device, 0
        place = torch.device("cpu") if config.offload else device.place
        self.moments = {
            weight: {kind: torch.zeros_like(local(weight), device=place) for kind in config.moments}
            for weight in weights
        }

    def tensors(self) -> list[Tensor]:
        return [moment for own in self.moments.values() for moment in own.values()]

    def reset(self) -> None:
        self.steps_done = 0
        for moment in self.tensors():
            moment.zero_()

    @torch.no_grad()
    def step(self, denominator: int, lr: float | None, other_norm: float) -> dict[str, float]:
        """Apply the summed gradient over `denominator`, unless it is not finite."""
        lr = learning_rate(self._config, self.steps_done) if lr is None else lr
        gradients = {one: local(torch.zeros_like(one) if one.grad is None else one.grad) for one in self.weights}
        whole = [gradient for weight, gradient in gradients.items() if not isinstance(weight, DTensor)]
        for gradient in whole:
            dist.all_reduce(gradient)
        gradients = {weight: gradient for weight, gradient in gradients.items() if gradient.numel()}
        counted = [one for weight, one in gradients.items() if isinstance(weight, DTensor) or dist.get_rank() == 0]
        torch._foreach_div_(list(gradients.values()), max(denominator, 1))
        squares = torch.zeros((), dtype=torch.float64, device=self._device.place)
        if counted:
            squares += torch.stack(torch._foreach_norm(counted)).double().square().sum()
        dist.all_reduce(squares)
        if math.isfinite(norm := math.hypot(math.sqrt(squares), other_norm)):  # over all ranks, so all decide alike
            if (factor := clip_factor(self._config, norm)) != 1:
                torch._foreach_mul_(list(gradients.values()), factor)
            for part in [dict([pair]) for pair in gradients.items()] if self._config.offload else [gradients]:
                self._update(part, lr)
            self.steps_done += 1
        return {"grad_norm": norm, "lr": lr, "skipped_step": float(not math.isfinite(norm))}

    def _update(self, gradients: dict[Tensor, Tensor], lr: float) -> None:
        config, groups, states = self._config, defaultdict(list), {}
        for weight, gradient in gradients.items():
            master = local(weight)
            master.grad = gradient
            groups[config.weight_decay if weight.ndim > 1 and weight not in self._exempt else 0.0].append(master)
            states[master] = {kind: moment.to(master.device) for kind, moment in self.moments[weight].items()}
            states[master]["step"] = master.new_full((), self.steps_done)
        kind, options = torch_optimizer(config)
        options["lr"] = lr
        inner = kind([{"params": own, "weight_decay": decay} for decay, own in groups.items()], **options)
        inner.state.update(states)
        inner.step()
        for weight, state in zip(gradients, states.values(), strict=True):
            for name, moment in self.moments[weight].items():
                if moment is not state[name]:
                    moment.copy_(state[name])
