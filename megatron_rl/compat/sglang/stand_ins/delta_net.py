"""Qwen3.5's and Qwen3-Next's kernels: the gated delta rule, token by token, and the norms and gates around it."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _gates(a_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return (-a_log.float().exp() * F.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def _scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, slots: Any, edges: Any) -> Tensor:
    """A state is `[heads, value dim, key dim]`."""
    q, k = (x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    output = torch.empty_like(v)
    for span, slot in zip(pairwise(edges.tolist()), slots.tolist(), strict=True):
        state = states[slot]
        for at in range(*span):
            state *= g[0, at, :, None, None].exp()
            state += beta[0, at, :, None, None] * (v[0, at, :, :, None] - state @ k[at, :, :, None]) * k[at, :, None]
            output[0, at] = (state @ q[at, :, :, None])[..., 0] * q.shape[-1] ** -0.5
    return output


def _prefill(*, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **batch: Any) -> tuple[Tensor, None, None]:
    where = batch["initial_state"], batch["initial_state_indices"], batch["cu_seqlens"]
    return _scan(q, k, v, g, beta, *where), None, None


def _decode(*, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **batch: Any) -> Tensor:
    where = batch["initial_state_source"], batch["initial_state_indices"], batch["cu_seqlens"]
    return _scan(q, k, v, *_gates(batch["A_log"], a, b, batch["dt_bias"]), *where)


def _split(qkvz: Tensor, ba: Tensor, key_heads: int, heads: int, key_dim: int, dim: int) -> tuple[Tensor, ...]:
    return qkvz[:, : -heads * dim], qkvz[:, -heads * dim :].unflatten(1, (heads, dim)), *ba.chunk(2, 1)


def _norms(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, dim: int) -> tuple[Tensor, ...]:
    pairs = (q, q_weight), (k, k_weight)
    return tuple(F.rms_norm(x.reshape(-1, dim).float(), [dim], 1 + w.float(), eps).to(x.dtype) for x, w in pairs)


def _gated_norms(both: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, dim: int, heads: int) -> Any:
    q, gate = both.unflatten(1, (heads, 2, dim)).unbind(2)
    return *_norms(q, k, q_weight, k_weight, eps, dim), gate.contiguous()


def _output_norm(x: Tensor, gate: Tensor, weight: Tensor, *unused: Any, eps: float, **more: Any) -> Tensor:
    return (F.rms_norm(x.float(), weight.shape, weight.float(), eps) * F.silu(gate.float())).to(x.dtype)


def _add_shared_expert(hidden: Tensor, gate: Tensor, shared: Tensor, total: Tensor) -> None:
    total += (hidden @ gate).sigmoid()[:, None] * shared


def install() -> None:
    import sgl_kernel.mamba

    vars(sgl_kernel.mamba).update(chunk_gated_delta_rule_cpu=_prefill)
    vars(torch.ops.sgl_kernel).update(
        fused_gdn_gating_cpu=_gates,
        fused_sigmoid_gating_delta_rule_update_cpu=_decode,
        fused_qkvzba_split_reshape_cat_contiguous_cpu=_split,
        fused_qk_gemma_rmsnorm_cpu=_norms,
        fused_qk_gemma_rmsnorm_with_gate_cpu=_gated_norms,
        fused_sigmoid_mul_cpu=lambda x, gate: x.mul_(gate.view_as(x).sigmoid()),
    )
    from sglang.kernels.ops.attention.fla import fused_norm_gate
    from sglang.kernels.ops.elementwise import elementwise

    # These two are Triton kernels, which SGLang calls on any device.
    fused_norm_gate.rms_norm_gated, elementwise.fused_gate_sigmoid_mul_add = _output_norm, _add_shared_expert
