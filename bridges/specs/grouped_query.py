"""Attention whose query heads share key-value heads in groups."""

from dataclasses import dataclass
from typing import Any

from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.specs.base import AttentionCosts, AttentionSpec, linear_rule


@dataclass(frozen=True, kw_only=True)
class GroupedQuerySpec(AttentionSpec):
    """Attributes:
    window: How many keys a query sees, its own included. None for all.
    sinks: Whether each head has a learned logit that joins its softmax.
    gated: Whether the query's projection also gives each head a gate, whose sigmoid multiplies the head's output.
    output_bias: Whether the output projection has a bias.
    norm_across_heads: Whether the query's and the key's norms each span all the heads, and not one.
    value_norm: Whether each value head is normalized, without a weight.
    keys_as_values: Whether the values come from the key's projection, before its norm and RoPE.
    head_dim: Where this layer's differs from the config's.
    kv_heads: Likewise.
    rotates: Whether it has RoPE.
    rope_key: Its entry in `rope_parameters`, where each type of layer has its own.
    """

    window: int | None = None
    sinks: bool = False
    gated: bool = False
    output_bias: bool = False
    norm_across_heads: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
    head_dim: int | None = None
    kv_heads: int | None = None
    rotates: bool = True
    rope_key: str | None = None

    @property
    def fits_transformer_engine(self) -> bool:
        return self == GroupedQuerySpec(shares_prefixes=self.shares_prefixes, cp_cut=self.cp_cut)

    def shape(self, hf: Any) -> tuple[int, int, int]:
        """Return the query heads, the key-value heads and the width of a head."""
        width = self.head_dim or getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
        return hf.num_attention_heads, self.kv_heads or hf.num_key_value_heads, width

    def costs(self, hf: Any, tp: int = 1) -> AttentionCosts:
        heads, groups, width = self.shape(hf)
        queries, keys = heads * width, groups * width
        held = 2 * max(groups, tp) * width // tp  # keys and values; ranks that share a key-value head each hold it
        return AttentionCosts(
            token=hf.hidden_size * ((2 + self.gated) * queries + (2 - self.keys_as_values) * keys),
            pair=2 * queries,
            most_keys=self.window,
            saved=(3 + 2 * self.gated) * queries // tp + held,  # with the input of the heads' norms
            gathered=held,
            cached=2 * keys,
        )

    def divided_by_tp(self, hf: Any, tp: int) -> dict[str, int]:
        heads, groups, width = self.shape(hf)
        shares_heads = tp % groups == 0  # several ranks may share one key-value head
        keys = {"QKV rows": (heads + 2 * groups) * width} if shares_heads else {"key-value heads": groups}
        return {"attention heads": heads, **keys}

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        groups = hf.num_key_value_heads
        by_head = {"parts": (hf.num_attention_heads, groups, groups), "groups": groups}
        qkv = linear_rule("self_attention.linear_qkv", 0, *(f"self_attn.{one}_proj" for one in "qkv"), **by_head)
        return [
            qkv,
            WeightRule("self_attention.linear_qkv.bias", [f"self_attn.{one}_proj.bias" for one in "qkv"], 0, **by_head),
            WeightRule("self_attention.q_layernorm.weight", ["self_attn.q_norm.weight"]),
            WeightRule("self_attention.k_layernorm.weight", ["self_attn.k_norm.weight"]),
            linear_rule("self_attention.linear_proj", 1, "self_attn.o_proj"),
        ]
