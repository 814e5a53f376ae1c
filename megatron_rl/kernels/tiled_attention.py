"""`sdpa_attention` in plain torch, for what no fused kernel takes. It runs on any device, and computes in fp32.

Only a tile of scores exists at a time, and no key is copied, so the memory is linear in the pack's tokens. The
backward pass computes each tile again. Keys that are outside the windows of a tile's queries are in no tile.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.packing.pack import Span

# A tile takes 4 MiB for each head. It must have room for as many keys as queries.
TILE_QUERIES, TILE_KEYS = 256, 4096


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[Span],
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    return _Tiled.apply(query, key, value, sinks, list(_tiles(spans, window)), scale)


def within_window(span: Span, window: int | None) -> Span:
    """Leave out the keys that are before the window of the span's first query."""
    if window is None:
        return span
    if window < 1:
        raise InputError(f"An attention window of {window} holds no key. Use at least 1, or None for no window.")
    wanted, parts = span.queries.stop - span.queries.start + window - 1, []
    for part in (span.keys, *reversed(span.prefixes)):
        if wanted > 0:
            parts.append(slice(max(part.start, part.stop - wanted), part.stop))
        wanted -= part.stop - part.start
    return Span(span.queries, parts[0], tuple(reversed(parts[1:])))


def sinks_gradient(sinks: Tensor, log_norm: Tensor, centre: Tensor) -> Tensor:
    """`log_norm` includes the sinks, and `centre` is each output times its gradient. Both are `[heads, queries]`."""
    return -((sinks[:, None] - log_norm).exp() * centre).sum(1).to(sinks.dtype)


class _Tile(NamedTuple):
    """Attributes:
    lead: How many positions the first query is after the first key.
    """

    queries: slice
    keys: slice
    lead: int
    window: int | None

    def scores(self, query: Tensor, key: Tensor, scale: float) -> Tensor:
        """From queries as `[tokens, kv heads, group, dim]`, return `[kv heads, group, queries, keys]`."""
        scores = torch.einsum("qhgd,khd->hgqk", query[self.queries].float() * scale, key[self.keys].float())
        rows, columns = scores.shape[2:]
        if self.lead < columns - 1 or (self.window is not None and self.lead + rows > self.window):
            visible = scores.new_ones((rows, columns), dtype=torch.bool).tril_(self.lead)
            if self.window is not None:
                visible.triu_(self.lead - self.window + 1)
            scores.masked_fill_(~visible, -math.inf)
        return scores


def _tiles(spans: Sequence[Span], window: int | None) -> Iterator[_Tile]:
    """A query's first tile holds its own key, so its log-sum-exp is finite from then on."""
    for queries, keys, prefixes in spans:
        for first in range(queries.start, queries.stop, TILE_QUERIES):
            rows = slice(first, min(first + TILE_QUERIES, queries.stop))
            seen = within_window(Span(rows, slice(keys.start, keys.stop - queries.stop + rows.stop), prefixes), window)
            lead = rows.start - rows.stop
            for part in (seen.keys, *reversed(seen.prefixes)):
                for stop in range(part.stop, part.start, -TILE_KEYS):
                    start = max(part.start, stop - TILE_KEYS)
                    lead += stop - start
                    yield _Tile(rows, slice(start, stop), lead, window)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: list[_Tile], scale: float
    ) -> Tensor:
        groups = key.shape[1], query.shape[1] // key.shape[1]
        output = query.new_zeros((*query.shape[:2], value.shape[2]), dtype=torch.float32)
        log_norm = query.new_full((query.shape[1], len(query)), -math.inf, dtype=torch.float32)
        if sinks is not None:
            log_norm.copy_(sinks[:, None])
        queries, outputs = query.unflatten(1, groups), output.unflatten(1, groups)
        for tile in tiles:
            scores, before = tile.scores(queries, key, scale), log_norm.unflatten(0, groups)[..., tile.queries]
            after = torch.logaddexp(before, scores.logsumexp(3))
            part = torch.einsum("hgqk,khd->qhgd", scores.sub_(after[..., None]).exp_(), value[tile.keys].float())
            outputs[tile.queries].mul_((before - after).exp().permute(2, 0, 1)[..., None]).add_(part)
            before.copy_(after)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, log_norm)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_norm = ctx.saved_tensors
        groups = key.shape[1], query.shape[1] // key.shape[1]
        centre = (grad.float() * output).sum(2).T
        for_query, for_key, for_value = (one.new_zeros(one.shape, dtype=torch.float32) for one in (query, key, value))
        queries, grads, for_queries = (one.unflatten(1, groups) for one in (query, grad, for_query))
        log_norms, centres = (one.unflatten(0, groups)[..., None] for one in (log_norm, centre))
        for tile in ctx.tiles:
            rows, keys = tile.queries, tile.keys
            weights = tile.scores(queries, key, ctx.scale).sub_(log_norms[:, :, rows]).exp_()
            for_value[keys].add_(torch.einsum("hgqk,qhgd->khd", weights, grads[rows].float()))
            for_scores = torch.einsum("qhgd,khd->hgqk", grads[rows].float(), value[keys].float())
            for_scores.sub_(centres[:, :, rows]).mul_(weights)
            for_queries[rows].add_(torch.einsum("hgqk,khd->qhgd", for_scores, key[keys].float()), alpha=ctx.scale)
            for_key[keys].add_(torch.einsum("hgqk,qhgd->khd", for_scores, queries[rows].float()), alpha=ctx.scale)
        for_sinks = sinks_gradient(sinks, log_norm, centre) if ctx.needs_input_grad[3] else None
        return *(one.to(query.dtype) for one in (for_query, for_key, for_value)), for_sinks, None, None
