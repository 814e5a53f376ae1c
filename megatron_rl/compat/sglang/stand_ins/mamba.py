"""Mamba-2's recurrence, token by token. A state is `[heads, head width, state width]`."""

from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_rl.compat.sglang.stand_ins import convolution


def _step(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    """Advance `state` in place. `dt`, `a` and `skip` are `[heads, 1]`, and `b` and `c` are `[groups, state width]`."""
    b, c = (one.float().repeat_interleave(len(x) // len(one), 0)[:, None] for one in (b, c))
    state.copy_(state * (dt * a).exp()[..., None] + (dt * x)[..., None] * b)
    return (state * c).sum(-1) + skip * x


def _prefill(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **batch: Any) -> tuple[None, Tensor, None]:
    edges, states = batch["cu_seqlens"].tolist(), batch["initial_states"]
    if states is None:
        states = x.new_zeros(len(edges) - 1, *x.shape[2:], b.shape[-1], dtype=batch["state_dtype"])
    dt, a, skip = F.softplus(dt[0].float() + batch["dt_bias"])[..., None], a[:, None], batch["D"][:, None]
    for state, span in zip(states, pairwise(edges), strict=True):
        for at in range(*span):
            batch["out"][0, at] = _step(state, x[0, at], dt[at], a, b[0, at], c[0, at], skip)
    return None, states, None


def _decode(states: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor, **batch: Any) -> None:
    """`dt`, `a` and `skip` come expanded to a head's width."""
    dt = F.softplus(dt.float() + batch["dt_bias"])[..., :1]
    for at, slot in enumerate(batch["state_batch_indices"].tolist()):
        batch["out"][at] = _step(states[slot], x[at], dt[at], a[:, :1, 0], b[at], c[at], skip[:, :1])


def install() -> None:
    from sglang.srt.layers.attention.mamba import mamba

    vars(mamba).update(mamba_chunk_scan_combined=_prefill, selective_state_update=_decode)
    for suffix in ("", "_triton"):
        vars(mamba)[f"causal_conv1d_fn{suffix}"] = convolution.prefill
        vars(mamba)[f"causal_conv1d_update{suffix}"] = convolution.decode
