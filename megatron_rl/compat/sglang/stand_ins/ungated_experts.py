"""Nemotron-H's experts, which square a ReLU, and its router's product. SGLang's torch form has only gated experts."""

from typing import Any

import torch
from torch import Tensor


def _experts(layer: Any, hidden: Tensor, routing: Any, options: Any) -> Tensor:
    """As a GPU's kernel does, this also applies the routed scaling factor."""
    output = torch.zeros_like(hidden)
    for expert in routing.topk_ids.unique().tolist():
        tokens, choices = (routing.topk_ids == expert).nonzero(as_tuple=True)
        rows = (hidden[tokens] @ layer.w13_weight[expert].T).relu().square() @ layer.w2_weight[expert].T
        output.index_add_(0, tokens, (rows * routing.topk_weights[tokens, choices, None]).to(output.dtype))
    return output * options.routed_scaling_factor


def install() -> None:
    from sglang.srt.layers.moe import fused_moe_native

    fused_moe_native.moe_forward_native, product = _experts, torch.mm

    def widening_product(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None, **more: Any) -> Tensor:
        return product(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype), **more)

    vars(torch)["mm"] = widening_product  # only CUDA's takes `out_dtype`
