"""MiniMax-M2: Mixtral's experts with biased sigmoid routing, and norms across all the query heads and all the keys."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_rl.bridges.family import MoEFamily
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.reader import Stored, is_in_fp32
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.bridges.specs.mlp import MLPSpec


class MiniMaxM2(MoEFamily):
    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    bridge = "mixtral"
    weight_names: ClassVar = {"router.expert_bias": ["block_sparse_moe.e_score_correction_bias"]}
    _fp32_router = False

    def fit_to(self, stored: Mapping[str, Stored]) -> None:
        """A checkpoint may keep its routers in fp32, as SGLang does. `save_pretrained` rounds them."""
        self._fp32_router = is_in_fp32(stored, ".gate.weight")

    @property
    def mlp_spec(self) -> MLPSpec:
        return MLPSpec(fp32_router=self._fp32_router)

    @property
    def prediction_layers(self) -> int:
        return self.options.get("num_mtp_modules") or 0

    @property
    def expert_width(self) -> int:
        return self.hf.intermediate_size

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(GroupedQuerySpec(norm_across_heads=True), "experts")

    def supported(self) -> dict[str, tuple[Any, ...]]:
        """transformers ignores most of these, which the published code and SGLang read."""
        limits = super().supported()
        del limits["partial_rotary_factor"]
        return limits | {
            "rotary_dim": (None, int(self.head_dim * (self.hf.rope_parameters.get("partial_rotary_factor") or 1))),
            "use_qk_norm": (None, True),
            "qk_norm_type": (None, "per_layer"),
            "use_routing_bias": (None, True),
            "scoring_func": (None, "sigmoid"),
            "shared_intermediate_size": (None, 0),
            "sliding_window": (None,),
            "attn_type_list": (None, [1] * self.hf.num_hidden_layers),  # 0 is the linear attention of MiniMax-M1
        }

    def megatron_options(self) -> dict[str, Any]:
        routing = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        return super().megatron_options() | routing | {"qk_layernorm": True}
