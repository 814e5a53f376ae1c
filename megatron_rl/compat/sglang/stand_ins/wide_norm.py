"""MiniMax-M2's norms of the queries and the keys, each over all heads. SGLang adds up the ranks' sums of squares."""

import torch
from torch import Tensor


def _squares(q: Tensor, k: Tensor) -> Tensor:
    return torch.stack([one.float().square().sum(-1, keepdim=True) for one in (q, k)])


def _normed(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, squares: Tensor, ranks: int, eps: float
) -> tuple[Tensor, ...]:
    parts = zip((q, k), (q_weight, k_weight), squares, strict=True)
    return tuple((x * (total / (x.shape[-1] * ranks) + eps).rsqrt() * weight).to(x.dtype) for x, weight, total in parts)


def install() -> None:
    from sglang.srt.models import minimax_m2

    minimax_m2.rms_sumsq_serial, minimax_m2.rms_apply_serial = _squares, _normed  # Triton kernels
