"""Gemma 4's fused norms and its routing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], None if weight is None else weight.float(), eps).to(x.dtype)


def _norm_heads(q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor, k_weight: Tensor, **sizes: Any) -> None:
    """In place. A layer that shares another's keys has neither `k` nor `v`."""
    for x, weight in ((q, q_weight), (k, k_weight), (v, None)):
        if x is not None:
            heads = x.unflatten(-1, (-1, sizes["head_dim"]))
            heads.copy_(_norm(heads, weight, sizes["eps"]))


def _end_layer(x: Tensor, weight: Tensor, residual: Tensor, scale: Tensor, eps: float) -> Tensor:
    return ((_norm(x, weight, eps) + residual) * scale).to(x.dtype)


def _end_sparse_layer(dense: Tensor, dense_weight: Tensor, routed: Tensor, routed_weight: Tensor, *rest: Any) -> Tensor:
    weight, residual, scale, dense_eps, routed_eps, eps = rest
    both = _norm(dense, dense_weight, dense_eps) + _norm(routed, routed_weight, routed_eps)
    return _end_layer(both, weight, residual, scale, eps)


def _weigh(logits: Tensor, experts: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return logits.float().softmax(-1) * scales[experts].float(), experts.int()


def _route(logits: Tensor, scales: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best, experts = logits.topk(top_k)
    return _weigh(best, experts, scales)


def install() -> None:
    vars(torch.ops.sgl_kernel).update(
        gemma_qkv_rmsnorm_cpu=_norm_heads,
        gemma_rmsnorm_residual_scalar_cpu=_end_layer,
        gemma_dual_rmsnorm_residual_scalar_cpu=_end_sparse_layer,
        gemma4_fused_routing_cpu=_route,
        gemma_routing_post_topk_cpu=_weigh,
    )
    from sglang.srt.layers.layernorm import Gemma4RMSNorm

    # A GPU's kernel always applies the weight. SGLang's torch form skips it in a router, whose scale it holds.
    Gemma4RMSNorm.forward_native = lambda norm, x: _norm(x, norm.weight + norm.scale_shift, norm.eps)
