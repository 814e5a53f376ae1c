"""Megatron's layer spec, local or for Transformer Engine, with our attention and what else it lacks."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layer_specs import GroupedQuerySpec, LatentSpec
from megatron_rl.compat.megatron import replace_mlp
from megatron_rl.kernels.layer_passes import Norm
from megatron_rl.kernels.norm_rope import rms_norm
from megatron_rl.kernels.swiglu import swiglu
from megatron_rl.model.attention.core import PackedAttention, RingAttention
from megatron_rl.model.attention.grouped_query import grouped_query_attention
from megatron_rl.model.attention.latent import latent_attention
from megatron_rl.model.experts import GroupedExperts
from megatron_rl.model.options import LayerOptions

# Each takes its spec, Megatron's spec of the layer's attention, the config, and whether Transformer Engine is in use.
_ATTENTION: dict[type, Callable[..., Any]] = {GroupedQuerySpec: grouped_query_attention, LatentSpec: latent_attention}


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self.passes = config.kernels.layers

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, Norm(self.weight, cast(float, self.eps)), self.passes)


class DenseMLP(MLP):
    """Megatron's own needs a compiler for its fused activation, and without one keeps two more tensors."""

    def forward(self, hidden: Tensor, **unused: Any) -> tuple[Tensor, None]:
        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0], self.config.kernels.layers))


class SharedExperts(SharedExpertMLP, DenseMLP):
    """Megatron's gate, around the MLP above."""


def _add_to_residual(factor: float, output: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
    return torch.add(residual, output[0], alpha=factor)


def block_spec(config: Any, family: Family, layer_options: LayerOptions, vp_stage: int | None) -> Any:
    fused = layer_options.transformer_engine
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=fused, normalization="RMSNorm", vp_stage=vp_stage)
    norm = spec.layer_norm = spec.layer_norm if fused else RMSNorm

    def residual_step(training: bool, fused: bool) -> Callable[..., Tensor]:
        return partial(_add_to_residual, family.multipliers.residual)

    spec.layer_specs = [copy.deepcopy(layer) for layer in spec.layer_specs]  # Megatron has like layers share one spec
    for index, stock in enumerate(spec.layer_specs, get_transformer_layer_offset(config, vp_stage=vp_stage)):
        kind, layer = family.layer(index).attention, stock.submodules
        attention = layer.self_attention.submodules
        for owner, name in ((layer, "input_layernorm"), (layer, "pre_mlp_layernorm")):
            if getattr(owner, name) is not IdentityOp:  # where it is, the next linear layer holds the norm
                setattr(owner, name, norm)
        layer.self_attn_bda = layer.mlp_bda = residual_step
        attention.core_attention = RingAttention if layer_options.ring else PackedAttention
        if config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = norm
        layer.self_attention = _ATTENTION[type(kind)](kind, layer.self_attention, config, fused)
        if not fused:
            experts = GroupedExperts if layer_options.grouped_experts else None
            layer.mlp = replace_mlp(layer.mlp, DenseMLP, SharedExperts, experts)
    return spec
