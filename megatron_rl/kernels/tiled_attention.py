"""`sdpa_attention` in plain torch, for what no fused kernel takes. It runs on any device, and adds up in fp32.

Only a tile of scores exists at a time, and no key is copied, so the memory is linear in the pack's tokens. The
backward pass computes each tile again. Keys that are outside the windows of a tile's queries are in no tile.

A tile's operands are `[kv heads, rows, dim]`, where the rows of a group's query heads follow each other.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.kernels.products import add_product
from megatron_rl.packing.pack import Span

# A tile takes 4 MiB for each head. It must have room for as many keys as queries.
TILE_QUERIES, TILE_KEYS = 256, 4096
Product = Callable[..., Tensor]


def upcast_product(left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
    return (left.float() if factor == 1 else left.float() * factor) @ right.float()


def half_product(left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
    """Only for CUDA, whose tensor cores take no fp32. Like the flash kernel, it rounds the softmax's weights."""
    result = left.new_empty((*left.shape[:2], right.shape[2]), dtype=torch.float32)
    for total, rows, columns in zip(result, left.to(right.dtype), right, strict=True):
        add_product(total, rows, columns, keep=False, factor=factor)
    return result


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[Span],
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    product: Product = upcast_product,
    tile_heads: int = 1,
) -> Tensor:
    """With fewer heads than `tile_heads`, a tile takes more queries, so that it is as much work as with that many."""
    queries = min(TILE_KEYS, TILE_QUERIES * max(1, tile_heads // query.shape[1]))
    return _Tiled.apply(query, key, value, sinks, list(_tiles(spans, window, queries)), scale, product)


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

    def own(self, heads: Tensor, groups: int) -> Tensor:
        """From `[queries, heads, dim]`, return a view of this tile's as `[kv heads, group, queries, dim]`."""
        return heads[self.queries].unflatten(1, (groups, -1)).permute(1, 2, 0, 3)

    def seen(self, heads: Tensor) -> Tensor:
        return heads[self.keys].transpose(0, 1)

    def masked(self, scores: Tensor) -> Tensor:
        """From `[kv heads, rows, keys]`, return `[kv heads, group, queries, keys]`."""
        scores = scores.unflatten(1, (-1, self.queries.stop - self.queries.start))
        rows, columns = scores.shape[2:]
        if self.lead < columns - 1 or (self.window is not None and self.lead + rows > self.window):
            visible = scores.new_ones((rows, columns), dtype=torch.bool).tril_(self.lead)
            if self.window is not None:
                visible.triu_(self.lead - self.window + 1)
            scores.masked_fill_(~visible, -math.inf)
        return scores


def _tiles(spans: Sequence[Span], window: int | None, most_queries: int) -> Iterator[_Tile]:
    """A query's first tile holds its own key, so its log-sum-exp is finite from then on."""
    for queries, keys, prefixes in spans:
        for first in range(queries.start, queries.stop, most_queries):
            rows = slice(first, min(first + most_queries, queries.stop))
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
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tiles: list[_Tile],
        scale: float,
        product: Product,
    ) -> Tensor:
        groups = key.shape[1]
        output = query.new_zeros((*query.shape[:2], value.shape[2]), dtype=torch.float32)
        log_norm = query.new_full((query.shape[1], len(query)), -math.inf, dtype=torch.float32)
        if sinks is not None:
            log_norm.copy_(sinks[:, None])
        for tile in tiles:
            scores = tile.masked(product(tile.own(query, groups).flatten(1, 2), tile.seen(key).mT, scale))
            before, outputs = log_norm.unflatten(0, (groups, -1))[..., tile.queries], tile.own(output, groups)
            after = torch.logaddexp(before, scores.logsumexp(3))
            part = product(scores.sub_(after[..., None]).exp_().flatten(1, 2), tile.seen(value))
            outputs.mul_((before - after).exp()[..., None]).add_(part.view(outputs.shape))
            before.copy_(after)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, log_norm)
        ctx.tiles, ctx.scale, ctx.product = tiles, scale, product
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_norm = ctx.saved_tensors
        groups, product = key.shape[1], ctx.product
        centre = (grad.float() * output).sum(2).T
        for_query, for_key, for_value = (one.new_zeros(one.shape, dtype=torch.float32) for one in (query, key, value))
        log_norms, centres = (one.unflatten(0, (groups, -1))[..., None] for one in (log_norm, centre))
        for tile in ctx.tiles:
            queries, grads = (tile.own(one, groups).flatten(1, 2) for one in (query, grad))
            keys, values, for_queries = tile.seen(key), tile.seen(value), tile.own(for_query, groups)
            weights = tile.masked(product(queries, keys.mT, ctx.scale)).sub_(log_norms[:, :, tile.queries]).exp_()
            tile.seen(for_value).add_(product(weights.flatten(1, 2).mT, grads))
            for_scores = product(grads, values.mT).view(weights.shape)
            for_scores = for_scores.sub_(centres[:, :, tile.queries]).mul_(weights).flatten(1, 2)
            for_queries.add_(product(for_scores, keys).view(for_queries.shape), alpha=ctx.scale)
            tile.seen(for_key).add_(product(for_scores.mT, queries), alpha=ctx.scale)
        for_sinks = sinks_gradient(sinks, log_norm, centre) if ctx.needs_input_grad[3] else None
        return *(one.to(query.dtype) for one in (for_query, for_key, for_value)), for_sinks, None, None, None
