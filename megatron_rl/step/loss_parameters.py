"""The worker's copy of the losses' own parameters, by name. It is whole on every rank, and in host memory.

On Ray each call brings a new copy of the loss, so a loss's tensors give only the starting values. They hold the
worker's values for the length of a pass, and are then put back as they were.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.backend.base import Backend
from megatron_rl.backend.updates import clip_factor, torch_optimizer
from megatron_rl.config import OptimizerConfig
from megatron_rl.errors import InputError
from megatron_rl.losses.base import LossBase, parameters_of
from megatron_rl.ranks import ParallelInfo, broadcast, gather, together


class Gradient(NamedTuple):
    """One parameter's part in a step.

    Attributes:
        lr: None is the model's rate.
        total: The sum over the step's calls and ranks, not yet divided. None if no gradient reached the parameter.
    """

    value: Tensor
    lr: float | None
    total: Tensor | None

    def after(self, earlier: "Gradient | None") -> "Gradient":
        if earlier is None or earlier.total is None:
            return self
        return self._replace(total=earlier.total if self.total is None else earlier.total + self.total)


class CallParameters:
    """The parameters of one call's loss, with the values that they have in that call. Building it is a collective.

    Args:
        known: The worker's values. Any other parameter starts from rank 0's value, since each rank may draw its own.
    """

    def __init__(self, loss: LossBase, known: Mapping[str, Tensor], model: Backend, info: ParallelInfo) -> None:
        self._found, self._device, self._info = parameters_of(loss), model.device, info
        self.tensors = [one.tensor for one in self._found.values()]
        self._gradients: list[Tensor | None] = []
        if self._found:
            self._check(known, model)
        new = {name: one.tensor.detach() for name, one in self._found.items() if name not in known}
        new = {name: value.to("cpu", copy=True).contiguous() for name, value in new.items()}
        self.new = list(new)
        self._values = {**known, **(broadcast(new) if new else {})}

    def _check(self, known: Mapping[str, Tensor], model: Backend) -> None:
        with together():
            weights = {one for module in model.modules() for one in module.parameters()}
            for name, (tensor, _) in self._found.items():
                if tensor in weights:
                    raise InputError(f"{name} is a weight of the model. A loss reads the model only through `policy`.")
                if name in known and known[name].shape != tensor.shape:
                    raise InputError(
                        f"{name} has shape {list(tensor.shape)}, but the worker has trained it with shape "
                        f"{list(known[name].shape)}. To start a new parameter, give it another name."
                    )
        everyone = gather([(name, list(tensor.shape), lr) for name, (tensor, lr) in self._found.items()])
        if (odd := next((one for one in everyone if one != everyone[0]), None)) is not None:
            raise InputError(f"The ranks' losses have different parameters: {everyone[0]} and {odd}. Pass the same.")

    @contextmanager
    def lent(self, *, on_host: bool = False) -> Iterator[None]:
        """Give the loss's tensors copies of the values, and keep the gradients that they get within the block."""
        with ExitStack() as undo:
            for name, (tensor, _) in self._found.items():
                undo.callback(_set, tensor, tensor.data, tensor.grad)
                value = self._values[name].clone()
                _set(tensor, value if on_host else self._device.take(value), None)
            yield
            self._gradients = [tensor.grad for tensor in self.tensors]

    def gradients(self) -> dict[str, Gradient]:
        """Sum the last block's gradients over the DP ranks. A collective. The TP and CP ranks have only copies."""
        if not self._found:
            return {}
        sizes = [tensor.numel() + 1 for tensor in self.tensors]  # a last entry counts the ranks that have a gradient
        flat = torch.zeros(sum(sizes), device=self._device.place)
        for part, gradient in zip(flat.split(sizes), self._gradients, strict=True):
            if gradient is not None and self._info.holds_output:
                part[:-1].copy_(gradient.flatten())
                part[-1:].fill_(1)
        dist.all_reduce(flat)
        return {
            name: Gradient(self._values[name], lr, part[:-1].view(tensor.shape) if part[-1] else None)
            for (name, (tensor, lr)), part in zip(self._found.items(), flat.cpu().split(sizes), strict=True)
        }


def _set(tensor: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = None
    tensor.data = data
    tensor.grad = gradient


def gradient_norm(gradients: Mapping[str, Gradient], denominator: int) -> float:
    norms = [float(one.total.double().norm()) for one in gradients.values() if one.total is not None]
    return math.hypot(*norms) / max(denominator, 1)


class LossParameters:
    """Attributes:
    values: Of every parameter that has been part of an optimizer step. None is ever written to in place.
    """

    def __init__(self, config: OptimizerConfig) -> None:
        self._config = config
        self.load({})

    def step(self, gradients: Mapping[str, Gradient], denominator: int, outcome: Mapping[str, float]) -> None:
        """Follow the model's step, whose `grad_norm` includes these gradients. Every rank computes the same."""
        config, (kind, options) = self._config, torch_optimizer(self._config)
        for name, (value, lr, total) in gradients.items():
            self.values[name] = value = value.clone()
            if total is not None and not outcome["skipped_step"]:
                value.grad = total / max(denominator, 1) * clip_factor(config, outcome["grad_norm"])
                options["lr"] = outcome["lr"] if lr is None else lr
                options["weight_decay"] = config.weight_decay if value.ndim > 1 else 0.0
                optimizer = kind([value], **options)
                optimizer.state[value] = self._moments.setdefault(name, {})
                optimizer.step()
                optimizer.zero_grad()

    def reset_optimizer(self) -> None:
        self._moments.clear()

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {name: {"value": value, **self._moments.get(name, {})} for name, value in self.values.items()}

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace everything, so that a parameter which `state` lacks starts again from its loss's value."""
        self._moments = {name: dict(own) for name, own in state.items()}
        self.values: dict[str, Tensor] = {name: own.pop("value") for name, own in self._moments.items()}
