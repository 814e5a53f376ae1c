"""The gated activation of an MLP. It keeps only its input, whose memory then holds the gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(both: Tensor) -> Tensor:
    """Return `silu(gate) * up`, for the two halves of the last axis. The backward pass overwrites `both`."""
    return _SwiGLU.apply(both)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        [both] = ctx.saved_tensors
        gate, up = both.chunk(2, -1)
        activation_grad = grad * up
        torch.ops.aten.silu(gate, out=up).mul_(grad)
        torch.ops.aten.silu_backward(activation_grad, gate, grad_input=gate)
        return both.detach()
