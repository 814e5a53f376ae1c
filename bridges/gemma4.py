"""Gemma 4: Gemma 3's layers with wider heads in the global ones, and in some models experts beside each MLP."""

import copy
import dataclasses
from typing import Any, ClassVar

from megatron_rl.bridges.form import Form
from megatron_rl.bridges.gemma3 import Gemma
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.rules import WeightRule, renamed

_MOE_NAMES = {
    "mlp.router.weight": ["router.proj.weight"],
    "mlp.router_scale": ["router.scale"],
    "mlp.expert_scales": ["router.per_expert_scale"],
    "mlp.experts.linear_fc1.weight": ["experts.gate_up_proj"],
    "mlp.experts.linear_fc2.weight": ["experts.down_proj"],
    "mlp.shared_experts.linear_fc1.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.shared_experts.linear_fc2.weight": ["mlp.down_proj.weight"],
    "mlp.pre_dense_norm.weight": ["pre_feedforward_layernorm.weight"],
    "mlp.post_dense_norm.weight": ["post_feedforward_layernorm_1.weight"],
    "mlp.pre_experts_norm.weight": ["pre_feedforward_layernorm_2.weight"],
    "mlp.post_experts_norm.weight": ["post_feedforward_layernorm_2.weight"],
}
_PER_LAYER = ("head_dim", "num_key_value_heads")


class Gemma4Text(Gemma):
    """Its `hf` has no `per_layer_config`, with which transformers refuses to give a head's width. `layer` has that."""

    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    weight_names: ClassVar = Gemma.weight_names | {"layer_scalar": ["layer_scalar"]}

    def __init__(self, hf_config: Any) -> None:
        super().__init__(hf_config)
        self._layers = list(self.hf.per_layer_config)
        self.hf = copy.copy(self.hf)
        self.hf.per_layer_config = None

    @property
    def experts(self) -> int:
        return self.hf.num_experts if self.hf.enable_moe_block else 0

    @property
    def top_k(self) -> int:
        return self.hf.top_k_experts if self.experts else 0

    @property
    def expert_width(self) -> int:
        return self.hf.moe_intermediate_size if self.experts else 0

    @property
    def shared_width(self) -> int:
        return self.hf.intermediate_size if self.experts else 0

    @property
    def sparse_layers(self) -> list[bool]:
        return [bool(self.experts)] * self.hf.num_hidden_layers

    def layer(self, index: int) -> LayerSpec:
        attention = dataclasses.replace(
            self.attention(index),
            value_norm=True,
            keys_as_values=self.hf.attention_k_eq_v and self.hf.layer_types[index] == "full_attention",
            head_dim=self._layers[index].head_dim,
            kv_heads=self._layers[index].num_key_value_heads,
        )
        if self.experts:
            return LayerSpec(attention, "experts", post_norms=True, scaled=True, experts_beside_mlp=True)
        return LayerSpec(attention, "dense", post_norms=True, scaled=True)

    def weight_rules(self) -> list[WeightRule]:
        return renamed(super().weight_rules(), _MOE_NAMES if self.experts else {})

    def supported(self) -> dict[str, tuple[Any, ...]]:
        given = self.options.get("per_layer_config") or {}
        per_layer = {at: {name: own[name] for name in _PER_LAYER if name in own} for at, own in given.items()}
        # A lone expert whose weight is normalized to 1 gives the router no gradient, and Megatron refuses it.
        single = {"top_k_experts": (2,)} if self.top_k == 1 else {}
        return {
            **super().supported(),
            "use_bidirectional_attention": (None, "vision"),  # the second applies to an image's tokens alone
            "num_kv_shared_layers": (0,),  # without which use_double_wide_mlp has no effect
            "hidden_size_per_layer_input": (0,),
            "per_layer_config": (None, per_layer),
            **single,
        }

    def megatron_options(self) -> dict[str, Any]:
        moe = {
            "num_moe_experts": self.experts,
            "moe_router_topk": self.top_k,
            "moe_ffn_hidden_size": self.expert_width,
            "moe_shared_expert_intermediate_size": self.shared_width,
        }
        return {"softmax_scale": 1.0, **(moe if self.experts else {})}


class Gemma4(Gemma4Text):
    """With towers for vision and audio."""

    model_type = "gemma4"
    architecture = "Gemma4ForConditionalGeneration"
    form = Form(
        body="model.language_model.",
        modules="model.language_model.",
        towers=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
    )
