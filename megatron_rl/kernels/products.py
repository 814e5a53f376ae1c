"""Matrix products in fp32, for the insides of autograd functions."""

import torch
from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor, *, keep: bool = True, factor: float = 1) -> Tensor:
    """Add `factor * left @ right` to the fp32 `total`. Without `keep`, overwrite it unread."""
    if left.dtype != torch.float32:
        return torch.addmm(total, left, right, out_dtype=torch.float32, beta=int(keep), alpha=factor, out=total)
    return total.addmm_(left, right, beta=int(keep), alpha=factor)


def add_upcast_product(total: Tensor, left: Tensor, right: Tensor, *, keep: bool = True, factor: float = 1) -> Tensor:
    """Only CUDA has a product of bf16 operands that does not round its result."""
    return add_product(total, left.float(), right.float(), keep=keep, factor=factor)
