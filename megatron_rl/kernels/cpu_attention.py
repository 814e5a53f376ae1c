"""`sdpa_attention` for the CPU, from the blocks of a pack that are wholly causal or wholly visible."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.attention import heads_first
from megatron_rl.kernels.tiled_attention import tiled_attention
from megatron_rl.packing.pack import Span


def blockwise_cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[Span],
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    known: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Run torch's CPU flash kernel on each block that is wholly causal or wholly visible, and merge the results.

    No key is copied and no mask is built, and all the responses to a prompt attend to it in one call.

    Args:
        known: The output and the log-sum-exp from an exact kernel. This call then only adds the backward pass.
    """
    if window is not None or sinks is not None:
        return tiled_attention(query, key, value, spans, scale, window=window, sinks=sinks)
    width = value.shape[-1]
    if width == key.shape[-1]:
        return _Blockwise.apply(query, key, value, _blocks(spans), scale, known)
    # The kernel has one head size, and latent attention has two.
    padded = (F.pad(tensor, (0, max(width, key.shape[-1]) - tensor.shape[-1])) for tensor in (query, key, value))
    return _Blockwise.apply(*padded, _blocks(spans), scale, None)[..., :width]


class _Block(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


def _blocks(spans: Sequence[Span]) -> list[_Block]:
    """Each query is in one causal block, which comes before its others."""
    blocks: list[_Block] = []
    readers: dict[tuple[int, int], list[slice]] = {}
    for queries, keys, prefixes in spans:
        split = keys.stop - (queries.stop - queries.start)
        blocks.append(_Block(queries, slice(split, keys.stop), True))
        if keys.start < split:
            blocks.append(_Block(queries, slice(keys.start, split), False))
        for prefix in prefixes:
            runs = readers.setdefault((prefix.start, prefix.stop), [])
            joins = runs and runs[-1].stop == queries.start
            runs.append(slice(runs.pop().start, queries.stop) if joins else queries)
    return blocks + [_Block(run, slice(*prefix), False) for prefix, runs in readers.items() for run in runs]


def _merged(query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float) -> tuple[Tensor, Tensor]:
    output = query.new_empty(query.shape, dtype=torch.float32)
    log_norm = query.new_empty(query.shape[:2], dtype=torch.float32)
    for rows, keys, causal in blocks:
        operands = map(heads_first, (query[rows], key[keys], value[keys]))
        part, norm = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, causal, scale=scale)
        part, norm = part[0].transpose(0, 1), norm[0].T
        if causal:
            output[rows], log_norm[rows] = part, norm
        else:
            output[rows].lerp_(part.float(), torch.sigmoid(norm - log_norm[rows])[..., None])
            log_norm[rows] = torch.logaddexp(norm, log_norm[rows])
    return output.to(query.dtype), log_norm


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float, known: Any
    ) -> Tensor:
        output, log_norm = known or _merged(query, key, value, blocks, scale)
        ctx.save_for_backward(query, key, value, output, log_norm)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_norm = ctx.saved_tensors
        totals = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (query, key, value)]
        # The kernel has a task for each kv head and batch entry. To busy more threads, each group becomes a batch.
        grads, queries, outputs, log_norms, query_grads = (
            tensor.unflatten(1, (key.shape[1], -1)).transpose(0, 2)  # [group, kv heads, tokens, ...]
            for tensor in (grad.contiguous(), query, output, log_norm, totals[0])
        )
        for rows, keys, causal in ctx.blocks:
            seen = (heads_first(tensor[keys]).expand(len(grads), -1, -1, -1) for tensor in (key, value))
            operands = grads[:, :, rows], queries[:, :, rows], *seen, outputs[:, :, rows], log_norms[:, :, rows]
            # Given the merged output and normalizer, the kernel returns exactly this block's share of the gradient.
            query_grad, *parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *operands, 0.0, causal, scale=ctx.scale
            )
            query_grads[:, :, rows].add_(query_grad)
            for total, part in zip(totals[1:], parts, strict=True):
                total[keys].add_(part.sum(0, dtype=torch.float32).transpose(0, 1))
        return *(total.to(query.dtype) for total in totals), None, None, None
