"""Under expert parallelism, another rank's expert is -1. A GPU's kernel skips it, and SGLang's torch form fails."""

from typing import Any

import torch
from torch import Tensor


def install() -> None:
    from sglang.srt.layers.moe import fused_moe_native

    all_experts = fused_moe_native.moe_forward_native

    def own_experts(layer: Any, hidden: Tensor, routing: Any, options: Any) -> Tensor:
        if layer.moe_ep_size == 1:
            return all_experts(layer, hidden, routing, options)
        tokens, choices = (routing.topk_ids >= 0).nonzero(as_tuple=True)
        output = torch.zeros_like(hidden)
        if not len(tokens):
            return output
        # Each of this rank's choices becomes a token with one expert.
        weights, ids = routing.topk_weights[tokens, choices, None], routing.topk_ids[tokens, choices, None]
        rows = all_experts(layer, hidden[tokens], routing._replace(topk_weights=weights, topk_ids=ids), options)
        return output.index_add_(0, tokens, rows)

    fused_moe_native.moe_forward_native = own_experts
