"""`sdpa_attention` for CUDA, in one call of torch's variable-length flash kernel.

Each span is a sequence of that call, whose keys are its prefixes and then its own. The kernel aligns its causal mask
with the last key, which is what a span needs. The copied keys are not kept: the backward pass gathers them again.
The kernel aligns a window in the same way, and the keys before a span's first window are not gathered.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.attention import sdpa_attention
from megatron_rl.kernels.copies import index_copies
from megatron_rl.kernels.exact.interface import Sequences
from megatron_rl.kernels.exact_layers import with_exact_value
from megatron_rl.kernels.layer_passes import Copies, LayerPasses
from megatron_rl.kernels.tiled_attention import half_product, sinks_gradient, tiled_attention, within_window
from megatron_rl.packing.pack import Span

# The backward kernel holds a gradient for each gathered key and query head, so more than these take another call.
MOST_KEYS = 1 << 15
_WIDEST_HEAD = 256  # that the kernel takes
# Wider heads are computed in tiles. TP leaves a rank few heads, and the GPU would wait for the launches of small tiles.
_wide_attention = partial(tiled_attention, product=half_product, tile_heads=32)


class _Call(NamedTuple):
    """Attributes:
    keys: The places in the pack to gather, or None for the whole pack as it is.
    sizes: The kernel's arguments: where each sequence's queries and keys start, and the most that any has.
    """

    queries: slice
    keys: Copies | None
    sizes: tuple[Tensor, Tensor, int, int]

    def operands(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.keys is None:
            return query, key, value
        return query[self.queries], key.index_select(0, self.keys.sources), value.index_select(0, self.keys.sources)


class IndexedSpans(list[Span]):
    """A micro-batch's spans, with the index tensors that the first layer with each window builds for the others."""

    def __init__(self, spans: Sequence[Span]) -> None:
        super().__init__(spans)
        self._calls: dict[int | None, list[_Call]] = {}
        self._sequences: Sequences | None = None

    def calls(self, key: Tensor, window: int | None = None) -> list[_Call]:
        if window not in self._calls:
            runs = list(_runs([within_window(span, window) for span in self]))
            self._calls[window] = [_index(run, key, alone=len(runs) == 1) for run in runs]
        return self._calls[window]

    def sequences(self, place: torch.device) -> Sequences:
        """Return the spans as the exact kernels take them."""
        if self._sequences is None:
            seen = [(*span.prefixes, span.keys) for span in self]
            asking, counts = [_length(span.queries) for span in self], [_length(*parts) for parts in seen]
            rows = torch.cat([torch.arange(part.start, part.stop) for parts in seen for part in parts])
            lists = [0, *accumulate(asking)], [0, *accumulate(counts[:-1])], counts
            edges, starts, lengths = (torch.tensor(one).to(place, non_blocking=True) for one in lists)
            self._sequences = Sequences(edges, starts, lengths, rows.to(place, non_blocking=True))
        return self._sequences


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[Span],
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    known: tuple[Tensor, Tensor] | None = None,
    passes: LayerPasses,
) -> Tensor:
    """The kernel has no fp32 form, so fp32 takes `sdpa_attention`. Heads that are too wide are computed in tiles.

    Args:
        known: The output and the log-sum-exp from an exact kernel. The flash kernel then runs only backward.
    """
    # The kernel has one head size, a multiple of 8. Latent attention has two.
    width = -(-max(key.shape[-1], value.shape[-1]) // 8) * 8
    if known and (query.dtype == torch.float32 or width != value.shape[-1] or width > _WIDEST_HEAD):
        return with_exact_value(varlen_attention(query, key, value, spans, scale, passes=passes), known[0])
    if query.dtype == torch.float32:
        return sdpa_attention(query, key, value, spans, scale, window=window, sinks=sinks)
    if width > _WIDEST_HEAD:
        return _wide_attention(query, key, value, spans, scale, window=window, sinks=sinks)
    calls = (spans if isinstance(spans, IndexedSpans) else IndexedSpans(spans)).calls(key, window)
    options = {"scale": scale} | ({} if window is None else {"window_size_left": window - 1, "window_size_right": 0})
    operands = (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in (query, key, value))
    output = _Varlen.apply(*(tensor.contiguous() for tensor in operands), sinks, calls, options, passes, known)
    return output if value.shape[-1] == width else output[..., : value.shape[-1]]


def _length(*parts: slice) -> int:
    return sum(part.stop - part.start for part in parts)


def _runs(spans: Sequence[Span]) -> Iterator[Sequence[Span]]:
    first = gathered = 0
    for at, span in enumerate(spans):
        seen = _length(*span.prefixes, span.keys)
        if gathered and gathered + seen > MOST_KEYS:
            yield spans[first:at]
            first, gathered = at, 0
        gathered += seen
    yield spans[first:]


def _index(spans: Sequence[Span], key: Tensor, alone: bool) -> _Call:
    def on_device(values: Tensor) -> Tensor:
        return values.to(key.device, non_blocking=True)

    def edges(lengths: list[int]) -> Tensor:
        return on_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))

    parts = [part for span in spans for part in (*span.prefixes, span.keys)]
    in_order = _length(*parts) == len(key) and all(one.stop == other.start for one, other in pairwise(parts))
    keys = None
    if not (alone and in_order):
        keys = index_copies(on_device(torch.cat([torch.arange(part.start, part.stop) for part in parts])), len(key))
    asking, seen = [_length(span.queries) for span in spans], [_length(*span.prefixes, span.keys) for span in spans]
    # The longest is only a bound. At 1 the kernel would take its path for decoding, which rearranges the heads.
    sizes = edges(asking), edges(seen), max(2, *asking), max(2, *seen)
    return _Call(slice(spans[0].queries.start, spans[-1].queries.stop), keys, sizes)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class _Varlen(torch.autograd.Function):
    """It calls the operators under `torch.nn.attention.varlen`, whose own arguments differ between torch's releases.

    The kernel has no sinks. A sink takes its share of each output and joins the log-sum-exp, and from those two the
    backward kernel finds the right gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        calls: list[_Call],
        options: dict[str, float],
        passes: LayerPasses,
        known: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        outputs, states = [], []
        for call in calls:
            if known:  # without dropout, the backward kernel reads neither of the last two
                log_norm = known[1][call.queries].T.clone(memory_format=torch.contiguous_format)
                states.append((log_norm, query.new_empty(2, dtype=torch.uint64), query.new_empty(0)))
                continue
            output, log_norm, seed, unused, _ = torch.ops.aten._flash_attention_forward(
                *call.operands(query, key, value), *call.sizes, 0.0, True, False, **options
            )
            if sinks is not None:  # log_norm is [heads, queries]
                output.mul_(torch.sigmoid(log_norm - sinks[:, None]).T[..., None])
                log_norm = torch.logaddexp(log_norm, sinks.float()[:, None])
            outputs.append(output)
            states.append((log_norm, seed, unused))
        output = known[0] if known else _joined(outputs)
        ctx.save_for_backward(query, key, value, sinks, output, *(tensor for state in states for tensor in state))
        ctx.calls, ctx.options, ctx.passes = calls, options, passes
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, *states = ctx.saved_tensors
        grad, for_sinks = grad.contiguous(), None
        if ctx.needs_input_grad[3]:
            for_sinks = sinks_gradient(sinks, torch.cat(states[::3], 1), (grad.float() * output).sum(2).T)

        def gradients(at: int) -> tuple[Tensor, Tensor, Tensor]:
            call, (log_norm, seed, unused) = ctx.calls[at], states[3 * at : 3 * at + 3]
            operands = grad[call.queries], *call.operands(query, key, value), output[call.queries], log_norm
            return torch.ops.aten._flash_attention_backward(
                *operands, *call.sizes, 0.0, True, seed, unused, **ctx.options
            )

        if ctx.calls[0].keys is None:
            return *gradients(0), for_sinks, None, None, None, None
        # A prefix's gradient is a sum over all the spans that read it, which half precision would round at each term.
        query_grads: list[Tensor] = []
        totals = [torch.zeros_like(key.flatten(1), dtype=torch.float32) if ctx.calls[1:] else None for _ in range(2)]
        for at, call in enumerate(ctx.calls):
            query_grad, *parts = gradients(at)
            query_grads.append(query_grad)
            pairs = zip(parts, totals, strict=True)
            sums = [ctx.passes.sum_copies(part.flatten(1), call.keys, total) for part, total in pairs]
        return _joined(query_grads), *(one.view(key.shape).to(key.dtype) for one in sums), for_sinks, *[None] * 4
