"""The forward pass of SGLang's Llama, Qwen3 and Qwen3-MoE, on the exact kernels.

Every weight is read from SGLang's modules in every pass, so an update leaves nothing stale. The host never waits for a
GPU here, and so the overlap scheduler can run ahead.
"""

import functools
from typing import Any

import torch
from sglang.srt.layers.moe.topk import capture_routed_experts_if_allowed
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from megatron_rl.kernels.exact.choice import choose_exact_kernels
from megatron_rl.kernels.exact.experts import choose_experts, expert_factors, run_experts
from megatron_rl.kernels.exact.interface import ExactKernels, Split
from megatron_rl.kernels.exact.rope import rope_frequencies


def run_layers(
    model: Any, input_ids: Tensor, positions: Tensor, batch: Any, embeddings: Any = None, **_: Any
) -> Tensor:
    """Return the final hidden states, `[tokens, hidden]`, which are whole on every TP rank."""
    # The ranks' embeddings are zero but for one, so their sum is exact in any order.
    hidden = model.embed_tokens(input_ids) if embeddings is None else embeddings
    kernels, ranks = choose_exact_kernels(hidden.device), get_parallel().tp_group
    split = Split(ranks.device_group if ranks.world_size > 1 else None)
    tables = kernels.rope_tables(positions, _frequencies(model, hidden.device))
    for layer in model.layers:
        normed = _norm(kernels, layer.input_layernorm, hidden)
        hidden = hidden + _attention(kernels, layer.self_attn, normed, tables, batch, split)
        normed = _norm(kernels, layer.post_attention_layernorm, hidden)
        mlp = _experts if hasattr(layer.mlp, "experts") else _dense
        hidden = hidden + mlp(kernels, layer.mlp, normed, split)
    return _norm(kernels, model.norm, hidden)


@functools.cache
def _frequencies(model: Any, place: torch.device) -> Tensor:
    """They are not a buffer of the model, which SGLang would release with the weights, or fill with noise."""
    return rope_frequencies(model.config.rope_parameters, model.layers[0].self_attn.head_dim).to(place)


def _norm(kernels: ExactKernels, module: Any, x: Tensor) -> Tensor:
    return kernels.norm(x, module.weight, module.variance_epsilon)


def _attention(
    kernels: ExactKernels, module: Any, x: Tensor, tables: tuple[Tensor, Tensor], batch: Any, split: Split
) -> Tensor:
    fused = kernels.linear(x, module.qkv_proj.weight, module.qkv_proj.bias)
    parts = fused.split([module.q_size, module.kv_size, module.kv_size], 1)
    query, key, value = (part.unflatten(1, (-1, module.head_dim)) for part in parts)
    if hasattr(module, "q_norm"):
        query, key = _norm(kernels, module.q_norm, query), _norm(kernels, module.k_norm, key)
    query, key = kernels.rotate(query, *tables), kernels.rotate(key, *tables)
    seen = module.attn(query.flatten(1), key.flatten(1), value.flatten(1).contiguous(), batch)
    return kernels.linear(seen, module.o_proj.weight, module.o_proj.bias, split=split)


def _dense(kernels: ExactKernels, module: Any, x: Tensor, split: Split) -> Tensor:
    hidden = kernels.swiglu(kernels.linear(x, module.gate_up_proj.weight), None)
    return kernels.linear(hidden, module.down_proj.weight, split=split)


def _experts(kernels: ExactKernels, module: Any, x: Tensor, split: Split) -> Tensor:
    """Each TP rank holds a part of every expert's width."""
    routing, experts = module.topk.topk_config, module.experts
    scores = kernels.linear(x, module.gate.weight, dtype=torch.float32)
    chosen = choose_experts(scores, routing.top_k)
    capture_routed_experts_if_allowed(routing, module.layer_id, chosen.int())
    factors = expert_factors(kernels, scores, chosen, routing.renormalize)
    return run_experts(kernels, x, chosen, factors, experts.w13_weight, experts.w2_weight, split)
