"""Copy rows, as for each of a token's experts, and add the copies up again. Each is the other's gradient.

A sum runs in fp32 and in a fixed order. Nothing here makes the host wait for the device.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.kernels.layer_passes import Copies, LayerPasses


def index_copies(sources: Tensor, rows: int) -> Copies:
    """`sources` names the row of each copy."""
    owners, order = sources.sort(stable=True)
    return Copies(sources, order, torch.searchsorted(owners, torch.arange(rows + 1, device=owners.device)))


def make_copies(rows: Tensor, copies: Copies, passes: LayerPasses) -> Tensor:
    return _MakeCopies.apply(rows, copies, passes)


def add_copies(values: Tensor, copies: Copies, passes: LayerPasses) -> Tensor:
    return _AddCopies.apply(values, copies, passes)


def reorder(rows: Tensor, order: Tensor) -> Tensor:
    """`rows[order]` for a permutation, whose gradient needs no sum."""
    return _Reorder.apply(rows, order)


class _MakeCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, copies: Copies, passes: LayerPasses) -> Tensor:
        ctx.copies, ctx.passes = copies, passes
        return rows.index_select(0, copies.sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.passes.sum_copies(grad.contiguous(), ctx.copies, None), None, None


class _AddCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, copies: Copies, passes: LayerPasses) -> Tensor:
        ctx.sources = copies.sources
        return passes.sum_copies(values.contiguous(), copies, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.sources), None, None


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [order] = ctx.saved_tensors
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return grad.index_select(0, inverse), None
