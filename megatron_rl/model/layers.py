"""Megatron's layer spec, local or for Transformer Engine, with our attention and what else it lacks."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.specs.base import NoAttention
from megatron_rl.bridges.specs.delta_net import DeltaNetSpec
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.bridges.specs.latent import LatentSpec
from megatron_rl.bridges.specs.mamba import MambaSpec
from megatron_rl.bridges.specs.sparse import SparseSpec
from megatron_rl.compat.megatron import replace_module
from megatron_rl.model.attention.core import PackedAttention, RingAttention
from megatron_rl.model.attention.delta_net import GatedDeltaNet
from megatron_rl.model.attention.grouped_query import GroupedQueryAttention, is_left_to_megatron
from megatron_rl.model.attention.latent import LatentAttention
from megatron_rl.model.attention.mamba import Mamba
from megatron_rl.model.attention.sparse import SparseAttention
from megatron_rl.model.experts_beside_mlp import ExpertsBesideMLP
from megatron_rl.model.half_layer import half_layer
from megatron_rl.model.mlp import local_mlp
from megatron_rl.model.norm import RMSNorm
from megatron_rl.model.options import LayerOptions
from megatron_rl.model.post_norm_layer import PostNormLayer

# Each module is built with its `spec`, and with Megatron's submodules of the layer's attention as `parts`.
_ATTENTION: dict[type, type] = {
    GroupedQuerySpec: GroupedQueryAttention,
    LatentSpec: LatentAttention,
    SparseSpec: SparseAttention,
    DeltaNetSpec: GatedDeltaNet,
    MambaSpec: Mamba,
}


def _add_to_residual(factor: float, output: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
    return torch.add(residual, output[0], alpha=factor)


def block_spec(config: Any, family: Family, layer_options: LayerOptions, vp_stage: int | None) -> Any:
    fused = layer_options.transformer_engine
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=fused, normalization="RMSNorm", vp_stage=vp_stage)
    norm = block.layer_norm = block.layer_norm if fused else RMSNorm

    def residual_step(training: bool, fused: bool) -> Callable[..., Tensor]:
        return partial(_add_to_residual, family.multipliers.residual)

    def build(index: int, stock: Any) -> Any:
        spec, layer = family.layer(index), stock.submodules
        kind, attention = spec.attention, layer.self_attention.submodules
        for owner, name in ((layer, "input_layernorm"), (layer, "pre_mlp_layernorm")):
            if getattr(owner, name) is not IdentityOp:  # where it is, the next linear layer holds the norm
                setattr(owner, name, norm)
        layer.self_attn_bda = layer.mlp_bda = residual_step
        attention.core_attention = RingAttention if layer_options.ring else PackedAttention
        if config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = norm
        is_stock = isinstance(kind, GroupedQuerySpec) and is_left_to_megatron(kind, config, fused)
        if not (is_stock or isinstance(kind, NoAttention)):
            layer.self_attention = ModuleSpec(_ATTENTION[type(kind)], params={"parts": attention, "spec": kind})
        if not fused:
            layer.mlp = local_mlp(layer.mlp, config, layer_options)
        if spec.experts_beside_mlp:
            layer.pre_mlp_layernorm, layer.mlp = IdentityOp, replace_module(layer.mlp, ExpertsBesideMLP)
        if spec.post_norms:
            stock.module, stock.params = PostNormLayer, {"scaled": spec.scaled}
        return half_layer(spec, stock) if isinstance(kind, NoAttention) or spec.mlp == "none" else stock

    # Megatron has like layers share one spec.
    numbered = enumerate(block.layer_specs, get_transformer_layer_offset(config, vp_stage=vp_stage))
    block.layer_specs = [build(index, copy.deepcopy(stock)) for index, stock in numbered]
    return block
