"""RMS normalization and rotary position embedding, apart or in one pass over the heads of a fused QKV projection."""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.kernels.layer_passes import LayerPasses, Norm, Rope


def rope_tables(positions: Tensor, frequencies: Tensor, factor: float, dtype: torch.dtype) -> Rope:
    angles = positions.float()[:, None] * frequencies
    return Rope((angles.cos() * factor).to(dtype), (angles.sin() * factor).to(dtype))


def rms_norm(hidden: Tensor, norm: Norm, passes: LayerPasses) -> Tensor:
    return _RMSNorm.apply(hidden.contiguous(), *norm, passes)


def rotate(heads: Tensor, rope: Rope, passes: LayerPasses) -> Tensor:
    """Rotate `[tokens, heads, width]`."""
    return _Rotate.apply(heads, rope, passes)


def split_heads(
    mixed: Tensor, norms: tuple[Norm, Norm] | None, rope: Rope | None, passes: LayerPasses
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the query, the key and the value, each `[tokens, heads, width]`. The first two get the norms and RoPE.

    Args:
        mixed: `[tokens, groups, queries + 2, width]`. A group has its query heads, then its key, and then its value.
        norms: The query's and the key's.
    """
    return _SplitHeads.apply(mixed.contiguous(), rope, passes, *(part for norm in norms or () for part in norm))


def _as_rows(hidden: Tensor) -> Tensor:
    return hidden.view(-1, 1, 1, hidden.shape[-1])


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float, passes: LayerPasses) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.eps, ctx.passes = eps, passes
        return passes.norm_rope(_as_rows(hidden), Norm(weight, eps), None).view(hidden.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        weight_grad = ctx.passes.norm_rope_gradient(
            _as_rows(grad.contiguous()), _as_rows(hidden), Norm(weight, ctx.eps), None, _as_rows(hidden_grad)
        )
        return hidden_grad, weight_grad, None, None


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so no activation is kept."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, rope: Rope, passes: LayerPasses) -> Tensor:
        ctx.rope, ctx.passes = rope, passes
        return passes.norm_rope(heads[:, None], None, rope)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        heads_grad = grad.new_empty(grad.shape)
        ctx.passes.norm_rope_gradient(grad.contiguous()[:, None], None, None, ctx.rope, heads_grad[:, None])
        return heads_grad, None, None


def _parts(mixed: Tensor) -> tuple[Tensor, ...]:
    return mixed.split([mixed.shape[2] - 2, 1, 1], 2)


class _SplitHeads(torch.autograd.Function):
    """`norms` is empty, or has the query's weight and epsilon and then the key's."""

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, rope: Rope | None, passes: LayerPasses, *norms: Any) -> tuple[Tensor, ...]:
        ctx.rope, ctx.passes, ctx.shape, ctx.epsilons = rope, passes, mixed.shape, norms[1::2]
        ctx.save_for_backward(*((mixed, *norms[::2]) if norms else ()))
        query, key, value = _parts(mixed)
        query = passes.norm_rope(query, Norm(*norms[:2]) if norms else None, rope)
        key = passes.norm_rope(key, Norm(*norms[2:]) if norms else None, rope)
        return query.flatten(1, 2), key.flatten(1, 2), value.flatten(1, 2).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, query_grad: Tensor, key_grad: Tensor, value_grad: Tensor) -> tuple[Tensor | None, ...]:
        mixed, *weights = ctx.saved_tensors or [None]
        mixed_grad = query_grad.new_empty(ctx.shape)
        sources, targets = (None, None) if mixed is None else _parts(mixed), _parts(mixed_grad)
        norm_grads: list[Tensor | None] = []
        for at, grad in enumerate((query_grad, key_grad)):
            norm = Norm(weights[at], ctx.epsilons[at]) if weights else None
            grad = grad.contiguous().view(targets[at].shape)
            weight_grad = ctx.passes.norm_rope_gradient(grad, sources[at], norm, ctx.rope, targets[at])
            norm_grads += [weight_grad, None] if norm else []
        targets[2].copy_(value_grad[:, :, None])
        return mixed_grad, None, None, *norm_grads
