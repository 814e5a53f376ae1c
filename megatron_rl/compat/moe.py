"""Mend Megatron's token dispatchers and routers (0.16.1 to 0.19). Transformer Engine's fused sorting stays."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_rl.compat.linear import CopiedLinear
from megatron_rl.compat.megatron import moe_layer, moe_utils, router, token_dispatcher
from megatron_rl.kernels.copies import add_copies, index_copies, make_copies, reorder
from megatron_rl.kernels.layer_passes import Copies, LayerPasses
from megatron_rl.kernels.router import router_logits
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.patching import patched

_PERMUTE_RETURNS_COUNTS = "tokens_per_expert" in inspect.signature(moe_utils.permute).parameters


def _permute(passes: LayerPasses, tokens: Tensor, routing_map: Tensor, **options: Any) -> tuple[Any, ...]:
    if options["fused"]:
        return moe_utils.permute(tokens, routing_map, **options)
    assert not options.get("drop_and_pad")
    # Sorting puts the chosen pairs of expert and token first. Selecting them by the mask would wait for the device.
    pairs = routing_map.T.flatten().argsort(descending=True, stable=True)[: int(options["num_out_tokens"])]
    copies = index_copies(pairs % len(tokens), len(tokens))
    weights = None if options.get("probs") is None else options["probs"].T.flatten().index_select(0, pairs)
    counts = (None, options.get("tokens_per_expert")) if _PERMUTE_RETURNS_COUNTS else ()
    return make_copies(tokens, copies, passes), weights, copies, *counts


def _unpermute(passes: LayerPasses, values: Tensor, copies: Copies, **options: Any) -> Tensor:
    if options["fused"]:
        return moe_utils.unpermute(values, copies, **options)
    assert "probs" not in options  # the experts have applied them
    return add_copies(values, copies, passes)


def _sort_chunks(
    rows: Tensor, sizes: Tensor, chunks: Tensor, probs: Tensor | None = None, *, fused: bool
) -> tuple[Tensor, Tensor | None]:
    """Put runs of `sizes` rows in the order `chunks`. Both are on the host."""
    if fused:
        return moe_utils.sort_chunks_by_idxs(rows, sizes, chunks, probs=probs, fused=True)
    if torch.equal(chunks, torch.arange(len(chunks))):  # without expert parallelism
        return rows, probs
    moves = torch.stack([sizes.cumsum(0)[chunks] - sizes[chunks].cumsum(0), sizes[chunks]])
    shifts, counts = moves.to(rows.device, non_blocking=True)
    order = shifts.repeat_interleave(counts, output_size=len(rows)).add_(torch.arange(len(rows), device=rows.device))
    return reorder(rows, order), None if probs is None else probs.index_select(0, order)


def _router_logits(
    kernels: KernelSet, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    assert dtype == torch.float32
    logits = router_logits(hidden, weight, kernels)
    return logits if bias is None else logits + bias


@contextlib.contextmanager
def mended_moe(kernels: KernelSet) -> Iterator[None]:
    """Replace the functions with which a MoE layer scores, sorts and adds up its tokens.

    Megatron adds a token's expert outputs in bf16 with a GPU's atomics, in no fixed order. The rounding can change
    later layers' routes, and the same weights would then give other log-probs. It also sorts with an operator for each
    expert and rank, and its router rounds fp32 to TF32 wherever Transformer Engine is installed. It builds the
    projections around latent experts only from Transformer Engine's linear layer.
    """
    permute, unpermute = partial(_permute, kernels.layers), partial(_unpermute, kernels.layers)
    with (
        patched(token_dispatcher, permute=permute, unpermute=unpermute, sort_chunks_by_idxs=_sort_chunks),
        patched(router, router_gating_linear=partial(_router_logits, kernels)),
        patched(moe_layer, create=True, HAVE_TE=True, TELinear=CopiedLinear),
    ):
        yield


def free_routing_weights(chunk: torch.nn.Module) -> None:
    """Have each MoE layer's dispatcher let go of the router's weights when the layer ends.

    Their graph holds the layer's input and its gradient, even through an offload. It also leads to the gradient hooks
    and so back to the model, in a cycle that the garbage collector cannot see.
    """
    for module in chunk.modules():
        if hasattr(module, "token_dispatcher"):
            module.register_forward_hook(_drop_graphs, always_call=True)


def _drop_graphs(layer: Any, *unused: Any) -> None:
    dispatcher = layer.token_dispatcher
    for owner in (dispatcher, getattr(dispatcher, "_comm_manager", dispatcher)):  # DeepEP's has the second
        fields = vars(owner)
        fields.update({name: None for name, one in fields.items() if isinstance(one, Tensor) and one.requires_grad})
