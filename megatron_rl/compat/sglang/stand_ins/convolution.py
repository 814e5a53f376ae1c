"""The short causal convolution, with SiLU, that comes before a recurrent layer's scan."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    """`inputs` are `[channels, tokens]`. `state` has the ones before them, and is brought up to date."""
    rows = torch.cat([state.to(inputs.dtype), inputs], 1)
    state.copy_(rows[:, -state.shape[1] :])
    return F.silu(F.conv1d(rows, weight[:, None], bias, groups=len(weight)))


def prefill(inputs: Tensor, weight: Tensor, bias: Tensor | None, *, conv_states: Tensor, **batch: Any) -> Tensor:
    slots, edges = batch["cache_indices"], batch["query_start_loc"].tolist()
    conv_states[slots[~batch["has_initial_state"]]] = 0
    runs = zip(pairwise(edges), slots.tolist(), strict=True)
    return torch.cat([_convolve(inputs[:, slice(*span)], weight, bias, conv_states[slot]) for span, slot in runs], 1)


def decode(inputs: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, *unused: Any, **batch: Any) -> Tensor:
    runs = zip(inputs, batch["conv_state_indices"].tolist(), strict=True)
    return torch.stack([_convolve(row[:, None], weight, bias, states[slot])[:, 0] for row, slot in runs])


def install() -> None:
    import sgl_kernel.mamba

    vars(sgl_kernel.mamba).update(causal_conv1d_fn_cpu=prefill, causal_conv1d_update_cpu=decode)
