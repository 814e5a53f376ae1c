"""A router's logits in fp32. Products of bf16 numbers are exact in fp32, so only an fp32 weight needs an fp32 input."""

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
        return kernels.add_product(logits, hidden.to(weight.dtype), weight.T, keep=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        weight_grad = grad.T @ hidden.to(weight.dtype) if ctx.needs_input_grad[1] else None
        return (grad @ weight).to(hidden.dtype), weight_grad, None
