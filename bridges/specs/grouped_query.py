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

    def parts(self, hf: Any) -> tuple[int, ...]:
        """Return the height in heads of each projection that is fused: the query's, the key's and any of the value."""
        heads, groups, _ = self.shape(hf)
        return (1 + self.gated) * heads, *[groups] * (2 - self.keys_as_values)

    def rows(self, hf: Any) -> int:
        return sum(self.parts(hf)) * self.shape(hf)[2]

    def costs(self, hf: Any, tp: int = 1) -> AttentionCosts:
        heads, groups, width = self.shape(hf)
        queries, keys = heads * width, groups * width
        held = 2 * max(groups, tp) * width // tp  # keys and values; ranks that share a key-value head each hold it
        return AttentionCosts(
            token=hf.hidden_size * (self.rows(hf) + queries),
            pair=2 * queries,
            most_keys=self.window,
            saved=(3 + 2 * self.gated) * queries // tp + held + self.value_norm * held // 2,  # with the norms' inputs
            gathered=held,
            cached=2 * keys,
        )

    def divided_by_tp(self, hf: Any, tp: int) -> dict[str, int]:
        heads, groups, _ = self.shape(hf)
        shares_heads = tp % groups == 0  # several ranks may share one key-value head
        keys = {"QKV rows": self.rows(hf)} if shares_heads else {"key-value heads": groups}
        return {"attention heads": heads, **keys}

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        by_head: dict[str, Any] = {"parts": self.parts(hf), "groups": self.shape(hf)[1]}
        fused = [f"self_attn.{one}_proj" for one in ("qk" if self.keys_as_values else "qkv")]
        return [
            linear_rule("self_attention.linear_qkv", 0, *fused, **by_head),
            WeightRule("self_attention.linear_qkv.bias", [f"{one}.bias" for one in fused], 0, **by_head),
            WeightRule("self_attention.q_layernorm.weight", ["self_attn.q_norm.weight"]),
            WeightRule("self_attention.k_layernorm.weight", ["self_attn.k_norm.weight"]),
            linear_rule("self_attention.linear_proj", 1, "self_attn.o_proj"),
            *[WeightRule("self_attention.linear_proj.bias", ["self_attn.o_proj.bias"])] * self.output_bias,
            *[WeightRule("self_attention.sinks", ["self_attn.sinks"], 0)] * self.sinks,
        ]
