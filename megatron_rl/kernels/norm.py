"""RMS normalization over the last axis."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """torch has a fused kernel on CUDA. On a CPU it makes a dozen passes, which only half precision needs."""
    if hidden.is_cpu and hidden.dtype == torch.float32:
        return _RMSNorm.apply(hidden.contiguous(), weight, eps)
    return F.rms_norm(hidden, weight.shape, weight, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        # This is layer norm's fused backward pass around a mean of zero, less its term for the mean.
        hidden_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return hidden_grad.add_((grad @ weight)[..., None].mul_(scale).div_(len(weight))), weight_grad, None
