"""The gated activation of an MLP. It keeps only its input, whose memory then holds the gradient."""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.kernels.layer_passes import LayerPasses


def swiglu(both: Tensor, passes: LayerPasses, weights: Tensor | None = None) -> Tensor:
    """Return `silu(gate) * up`, for the two halves of the last axis. The backward pass overwrites `both`.

    Args:
        weights: An fp32 factor for each row, which for an expert is the router's weight.
    """
    return _SwiGLU.apply(both.contiguous(), None if weights is None else weights.contiguous(), passes)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor | None, passes: LayerPasses) -> Tensor:
        ctx.save_for_backward(both, weights)
        ctx.passes = passes
        return passes.swiglu(both.flatten(0, -2), weights).unflatten(0, both.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        both, weights = ctx.saved_tensors
        weights_grad = ctx.passes.swiglu_gradient(grad.contiguous().flatten(0, -2), both.flatten(0, -2), weights)
        # autograd does not see a Triton kernel's writes, and would let a second backward pass read the gradient.
        torch.autograd.graph.increment_version(both)
        return both.detach(), weights_grad, None
