"""Exact attention over a pack. The device's ordinary kernel finds the gradients, from the exact output."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_rl.kernels.exact.interface import ExactKernels
from megatron_rl.kernels.varlen_attention import IndexedSpans
from megatron_rl.packing.pack import Span


def exact_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[Span],
    scale: float,
    *,
    window: None = None,
    sinks: None = None,
    exact: ExactKernels,
    ordinary: Callable[..., Tensor],
) -> Tensor:
    """It takes what every `KernelSet.attention` takes, but no covered model has a window or sinks."""
    assert window is None
    assert sinks is None
    spans = spans if isinstance(spans, IndexedSpans) else IndexedSpans(spans)
    known = exact.attention(query.detach(), key.detach(), value.detach(), spans.sequences(key.device), scale)
    return ordinary(query, key, value, spans, scale, known=known) if torch.is_grad_enabled() else known[0]
