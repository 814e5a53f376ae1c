"""The experts' biases, as a product with a matrix that has a row for each token and a column for each expert.

Indexing would add up a bias's gradient in bf16 with a GPU's atomics. A product adds it in fp32 and in a fixed order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def expert_membership(tokens: Tensor, ends: Tensor) -> Tensor:
    """Return `[tokens, experts]`, which in column `e` is 1 from row `ends[e - 1]` to `ends[e]`, and otherwise 0."""
    rows = torch.arange(len(tokens), dtype=ends.dtype, device=ends.device)[:, None]
    return ((rows < ends) & (rows >= torch.cat([ends.new_zeros(1), ends[:-1]]))).to(tokens.dtype)


def add_expert_bias(
    output: Tensor, shares: Tensor, bias: Tensor, first: int, total: Tensor | None, add_product: Callable[..., Tensor]
) -> Tensor:
    """Add `shares @ bias` in place to the columns of `output` from `first` on, and return it.

    Args:
        shares: How much of each expert's bias each token takes.
        total: An fp32 sum to which the backward pass adds the bias's gradient, in place of autograd's.
    """
    return _AddBias.apply(output, shares, bias, first, total, add_product)


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, shares: Tensor, bias: Tensor, first: int, total: Tensor | None, add_product: Any
    ) -> Tensor:
        ctx.save_for_backward(shares, bias)
        ctx.first, ctx.total, ctx.add_product = first, total, add_product
        output.narrow(1, first, bias.shape[1]).addmm_(shares, bias)
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (shares, bias), bias_grad = ctx.saved_tensors, None
        own = grad.narrow(1, ctx.first, bias.shape[1])
        if ctx.needs_input_grad[2]:
            bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.total is None else None
            if len(grad):  # spare the product an empty operand
                ctx.add_product(bias_grad if ctx.total is None else ctx.total, shares.T, own)
        return grad, own @ bias.T if ctx.needs_input_grad[1] else None, bias_grad, None, None, None
