"""The gated activation of an MLP. It keeps only its input, and makes one new tensor in each direction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(both: Tensor) -> Tensor:
    """Return `silu(gate) * up`, for the two halves of the last axis."""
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
        result = torch.empty_like(both)
        (gate, up), (gate_grad, up_grad) = both.chunk(2, -1), result.chunk(2, -1)
        torch.ops.aten.silu_backward(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
        torch.ops.aten.silu(gate, out=up_grad).mul_(grad)
        return result
