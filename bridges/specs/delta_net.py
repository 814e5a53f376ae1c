"""Gated DeltaNet: a short convolution, and a recurrence whose state is one matrix for each value head."""

from dataclasses import dataclass
from typing import Any

from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.specs.base import AttentionCosts, AttentionSpec, linear_rule

_CHUNK = 64  # tokens within which the kernel works like attention


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(AttentionSpec):
    """Its weights' rows are grouped by key head, so that TP and then CP each take a run of heads.

    Attributes:
        joint_projections: Whether one matrix gives the query, the key, the value and the gate, and another the write
            strength and the decay. If not, the gate, the strength and the decay each have a matrix of their own.
        fp32_decay: Whether `A_log` is held and saved in fp32, whatever the model's dtype.
        fp32_norm: Likewise for the weight of the output's norm.
    """

    joint_projections: bool = False
    fp32_decay: bool = False
    fp32_norm: bool = False

    def widths(self, hf: Any) -> tuple[int, int, int]:
        """Return the widths of one key head's query, of its key, and of all the value heads that it serves."""
        served = hf.linear_num_value_heads // hf.linear_num_key_heads
        return hf.linear_key_head_dim, hf.linear_key_head_dim, served * hf.linear_value_head_dim

    def costs(self, hf: Any, tp: int = 1) -> AttentionCosts:
        heads, key_dim, value_dim = hf.linear_num_value_heads, hf.linear_key_head_dim, hf.linear_value_head_dim
        values, convolved = heads * value_dim, hf.linear_num_key_heads * sum(self.widths(hf))
        weights = hf.hidden_size * (convolved + 2 * values + 2 * heads) + convolved * hf.linear_conv_kernel_dim
        recurrence = heads * (3 * key_dim * value_dim + _CHUNK * (3 * key_dim + 2 * value_dim))
        # Both sides of the convolution, a row of each chunk's triangle, and the norm's input, gate and two results.
        saved = 2 * convolved + heads * _CHUNK + 4 * values
        return AttentionCosts(
            token=weights + recurrence,
            saved=saved // tp + hf.hidden_size * (tp > 1),  # the input, which is gathered once for all the projections
            state=2 * values * key_dim + convolved * (hf.linear_conv_kernel_dim - 1),  # the matrices are in fp32
        )

    def divided_by_tp(self, hf: Any, tp: int) -> dict[str, int]:
        return {"key heads of linear attention": hf.linear_num_key_heads}

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        by_head: dict[str, Any] = {"parts": self.widths(hf), "groups": hf.linear_num_key_heads}
        inputs = {"qkvz": {}, "ba": {}} if self.joint_projections else {"qkv": by_head, "z": {}, "b": {}, "a": {}}
        return [
            *(
                linear_rule(f"self_attention.linear_in.{name}", 0, f"linear_attn.in_proj_{name}", **options)
                for name, options in inputs.items()
            ),
            WeightRule("self_attention.conv_weight", ["linear_attn.conv1d.weight"], 0, **by_head),
            WeightRule("self_attention.A_log", ["linear_attn.A_log"], 0),
            WeightRule("self_attention.dt_bias", ["linear_attn.dt_bias"], 0),
            WeightRule("self_attention.norm_weight", ["linear_attn.norm.weight"]),
            linear_rule("self_attention.linear_out", 1, "linear_attn.out_proj"),
        ]
