"""SwiGLU and an MLP's other activations. Each keeps only its input, whose memory then holds the gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_rl.kernels.layer_passes import Activation, LayerPasses


def swiglu(both: Tensor, passes: LayerPasses, weights: Tensor | None = None) -> Tensor:
    """Return `silu(gate) * up`, for the two halves of the last axis. The backward pass overwrites `both`.

    Args:
        weights: An fp32 factor for each row, which for an expert is the router's weight.
    """
    return activate(both, None, passes, weights)


def activate(
    source: Tensor, activation: Activation | None, passes: LayerPasses, weights: Tensor | None = None
) -> Tensor:
    """Like `swiglu`, which it is without an `activation`."""
    pair: list[Callable[..., Any]] = [passes.swiglu, passes.swiglu_gradient]
    if activation is not None:
        general: list[Callable[..., Any]] = [passes.activate, passes.activate_gradient]
        pair = [partial(one, activation=activation) for one in general]
    return _Activation.apply(source.contiguous(), None if weights is None else weights.contiguous(), *pair)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, weights: Tensor | None, function: Any, gradient: Any) -> Tensor:
        ctx.save_for_backward(source, weights)
        ctx.gradient = gradient
        return function(source.flatten(0, -2), weights).unflatten(0, source.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, weights = ctx.saved_tensors
        weights_grad = ctx.gradient(grad.contiguous().flatten(0, -2), source.flatten(0, -2), weights)
        # autograd does not see a Triton kernel's writes, and would let a second backward pass read the gradient.
        torch.autograd.graph.increment_version(source)
        return source.detach(), weights_grad, None, None
