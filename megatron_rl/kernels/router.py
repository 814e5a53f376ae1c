"""A router's logits in fp32. Products of bf16 numbers are exact in fp32, so no operand is copied to it."""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.kernels.sets import KernelSet


def router_logits(hidden: Tensor, weight: Tensor, kernels: KernelSet) -> Tensor:
    return _Logits.apply(hidden.flatten(0, -2), weight, kernels).unflatten(0, hidden.shape[:-1])


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, kernels: KernelSet) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        if kernels.exact:
            return kernels.exact.linear(hidden, weight, dtype=torch.float32)
        logits = hidden.new_empty((len(hidden), len(weight)), dtype=torch.float32)
        return kernels.add_product(logits, hidden, weight.T, keep=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return grad @ weight, grad.T @ hidden if ctx.needs_input_grad[1] else None, None
