"""Copy each token once for each of its experts, and add the copies up again. Each is the other's gradient.

A sum runs in fp32 and in a fixed order. `sources` names the token of each copy.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def make_copies(tokens: Tensor, sources: Tensor) -> Tensor:
    return _MakeCopies.apply(tokens, sources)


def add_copies(copies: Tensor, sources: Tensor, tokens: int) -> Tensor:
    return _AddCopies.apply(copies, sources, tokens)


def _sums(copies: Tensor, sources: Tensor, tokens: int) -> Tensor:
    if not len(copies):
        return copies.new_zeros((tokens, copies.shape[1]))
    owners, order = sources.sort(stable=True)
    starts = torch.searchsorted(owners, torch.arange(tokens, device=owners.device))
    return F.embedding_bag(order, copies.detach(), starts, mode="sum")


class _MakeCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        ctx.tokens = len(tokens)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [sources] = ctx.saved_tensors
        return _sums(grad.contiguous(), sources, ctx.tokens), None


class _AddCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, sources: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(sources)
        return _sums(copies, sources, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
