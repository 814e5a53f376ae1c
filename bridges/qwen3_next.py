"""Qwen3-Next, in which most layers are Gated DeltaNets and the others have gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.form import Form
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.qwen_moe import Qwen3MoE
from megatron_rl.bridges.reader import Stored, is_in_fp32
from megatron_rl.bridges.specs.delta_net import DeltaNetSpec
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec


class DeltaNetHybrid(Family):
    """What Qwen3-Next and Qwen3.5 have in common."""

    delta_net: DeltaNetSpec

    def fit_to(self, stored: Mapping[str, Stored]) -> None:
        """Qwen3.5's releases have two weights of each such layer in fp32, and `save_pretrained` rounds them."""
        decay, norm = is_in_fp32(stored, "linear_attn.A_log"), is_in_fp32(stored, "linear_attn.norm.weight")
        self.delta_net = replace(self.delta_net, fp32_decay=decay, fp32_norm=norm)

    def layer(self, index: int) -> LayerSpec:
        is_recurrent = self.hf.layer_types[index] == "linear_attention"
        attention = self.delta_net if is_recurrent else GroupedQuerySpec(gated=True)
        return LayerSpec(attention, "experts" if self.sparse_layers[index] else "dense")

    def supported(self) -> dict[str, tuple[Any, ...]]:
        """transformers ignores the options of the two gates, which SGLang reads."""
        hf, limits = self.hf, super().supported()
        del limits["partial_rotary_factor"]
        served = max(1, hf.linear_num_value_heads // hf.linear_num_key_heads)
        return limits | {
            "layer_types": ([kind if kind == "linear_attention" else "full_attention" for kind in hf.layer_types],),
            "linear_num_value_heads": (served * hf.linear_num_key_heads,),
            "use_sliding_window": (None, False),
            "attn_output_gate": (None, True),
            "output_gate_type": (None, "silu", "swish"),
        }

    def megatron_options(self) -> dict[str, Any]:
        norms = {"layernorm_zero_centered_gamma": True, "qk_layernorm": True}
        return super().megatron_options() | norms | ({"moe_shared_expert_gate": True} if self.experts else {})


class Qwen3Next(DeltaNetHybrid, Qwen3MoE):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    bridge = "qwen3_moe"
    form = Form(predictors=("mtp",))
    delta_net = DeltaNetSpec(joint_projections=True)

    @property
    def shared_width(self) -> int:
        return self.hf.shared_expert_intermediate_size
