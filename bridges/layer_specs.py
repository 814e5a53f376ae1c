"""The kinds of attention and MLP, and the weights of each. `model/attention/` has a file for each kind of attention."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from megatron_rl.bridges.rules import WeightRule


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(ABC):
    """Attributes:
    shares_prefixes: Whether it can compute a prefix once for all the samples that have it.
    cp_cut: Where CP may cut a sample: between any two tokens, or nowhere.
    """

    shares_prefixes: bool = True
    cp_cut: Literal["anywhere", "nowhere"] = "anywhere"

    @abstractmethod
    def weight_rules(self, hf: Any) -> list[WeightRule]: ...


class GroupedQuerySpec(AttentionSpec):
    def weight_rules(self, hf: Any) -> list[WeightRule]:
        groups = hf.num_key_value_heads
        by_head = {"parts": (hf.num_attention_heads, groups, groups), "groups": groups}
        qkv = _linear("self_attention.linear_qkv", 0, *(f"self_attn.{one}_proj" for one in "qkv"), **by_head)
        return [
            qkv,
            WeightRule("self_attention.linear_qkv.bias", [f"self_attn.{one}_proj.bias" for one in "qkv"], 0, **by_head),
            WeightRule("self_attention.q_layernorm.weight", ["self_attn.q_norm.weight"]),
            WeightRule("self_attention.k_layernorm.weight", ["self_attn.k_norm.weight"]),
            _linear("self_attention.linear_proj", 1, "self_attn.o_proj"),
        ]


@dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """`interleaved` says whether the rotated pairs are neighbours, and not half the rotated width apart."""

    interleaved: bool

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        kv_down = _linear("self_attention.linear_kv_down_proj", None, "self_attn.kv_a_proj_with_mqa")
        return [
            _linear("self_attention.linear_q_proj", 0, "self_attn.q_proj"),
            # SGLang fuses the two down projections only within a call.
            _linear("self_attention.linear_q_down_proj", None, "self_attn.q_a_proj", bucket_mate=kv_down.name),
            WeightRule("self_attention.q_layernorm.weight", ["self_attn.q_a_layernorm.weight"]),
            _linear("self_attention.linear_q_up_proj", 0, "self_attn.q_b_proj"),
            kv_down,
            WeightRule("self_attention.kv_layernorm.weight", ["self_attn.kv_a_layernorm.weight"]),
            _linear("self_attention.linear_kv_up_proj", 0, "self_attn.kv_b_proj"),
            _linear("self_attention.linear_proj", 1, "self_attn.o_proj"),
        ]


class LayerSpec(NamedTuple):
    attention: AttentionSpec
    mlp: Literal["dense", "experts"]

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        """Both kinds of MLP have rules, since a bridge may choose the other. This layer's come last, and so count."""
        dense = _gated("mlp", "mlp")
        return self.attention.weight_rules(hf) + (dense + _EXPERTS if self.mlp == "experts" else _EXPERTS + dense)


def _linear(module: str, dim: int | None, *hf_modules: str, **options: Any) -> WeightRule:
    return WeightRule(f"{module}.weight", [f"{one}.weight" for one in hf_modules], dim, lora="linear", **options)


def _gated(module: str, hf_module: str) -> list[WeightRule]:
    return [
        _linear(f"{module}.linear_fc1", 0, f"{hf_module}.gate_proj", f"{hf_module}.up_proj", parts=(1, 1)),
        _linear(f"{module}.linear_fc2", 1, f"{hf_module}.down_proj"),
    ]


_GATE_UP, _DOWN = _gated("mlp.experts", "mlp.experts.{expert_id}")
_EXPERTS = [
    WeightRule("mlp.router.weight", ["mlp.gate.weight"], lora="router", aliases=["gate.weight", "router.weight"]),
    WeightRule("mlp.router.expert_bias", ["mlp.gate.e_score_correction_bias"]),
    _GATE_UP._replace(aliases=["experts.gate_up_proj"]),
    _DOWN._replace(aliases=["experts.down_proj"]),
    *_gated("mlp.shared_experts", "mlp.shared_expert"),
    WeightRule("mlp.shared_experts.gate_weight", ["mlp.shared_expert_gate.weight"], lora="gate"),
]
_PLURAL = {rule.name: list(rule.hf_names) for rule in _gated("mlp.shared_experts", "mlp.shared_experts")}
# The `weight_names` that come with one of mbridge's bridges.
BRIDGE_NAMES = {
    "glm4_moe": _PLURAL,
    "deepseek_v3": _PLURAL,
    "mixtral": {
        "mlp.router.weight": ["block_sparse_moe.gate.weight"],
        _GATE_UP.name: [f"block_sparse_moe.experts.{{expert_id}}.{one}.weight" for one in ("w1", "w3")],
        _DOWN.name: ["block_sparse_moe.experts.{expert_id}.w2.weight"],
    },
}
