"""Multi-head latent attention (MLA)."""

from dataclasses import dataclass
from typing import Any

from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.specs.base import AttentionCosts, AttentionSpec, linear_rule


@dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """`interleaved` says whether the rotated pairs are neighbours, and not half the rotated width apart."""

    interleaved: bool

    @property
    def fits_transformer_engine(self) -> bool:
        return True

    def costs(self, hf: Any, tp: int = 1) -> AttentionCosts:
        heads, latent = hf.num_attention_heads, hf.kv_lora_rank + hf.qk_rope_head_dim
        down = hf.hidden_size * ((hf.q_lora_rank or 0) + latent)
        query = (hf.q_lora_rank or hf.hidden_size) * hf.qk_head_dim
        key_value = hf.kv_lora_rank * (hf.qk_nope_head_dim + hf.v_head_dim)
        pair = heads * (hf.qk_head_dim + hf.v_head_dim)
        token = down + heads * (query + key_value + hf.v_head_dim * hf.hidden_size)
        gathered = (hf.kv_lora_rank + pair) // tp  # only latents travel, but each rank expands them all
        return AttentionCosts(token, pair, saved=5 * pair // 2 // tp, gathered=gathered, cached=latent)

    def divided_by_tp(self, hf: Any, tp: int) -> dict[str, int]:
        return {"attention heads": hf.num_attention_heads}

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        kv_down = linear_rule("self_attention.linear_kv_down_proj", None, "self_attn.kv_a_proj_with_mqa")
        return [
            linear_rule("self_attention.linear_q_proj", 0, "self_attn.q_proj"),
            # SGLang fuses the two down projections only within a call.
            linear_rule("self_attention.linear_q_down_proj", None, "self_attn.q_a_proj", bucket_mate=kv_down.name),
            WeightRule("self_attention.q_layernorm.weight", ["self_attn.q_a_layernorm.weight"]),
            linear_rule("self_attention.linear_q_up_proj", 0, "self_attn.q_b_proj"),
            kv_down,
            WeightRule("self_attention.kv_layernorm.weight", ["self_attn.kv_a_layernorm.weight"]),
            linear_rule("self_attention.linear_kv_up_proj", 0, "self_attn.kv_b_proj"),
            linear_rule("self_attention.linear_proj", 1, "self_attn.o_proj"),
        ]
