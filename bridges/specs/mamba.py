"""Mamba-2."""

from dataclasses import dataclass
from typing import Any

from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.specs.base import AttentionCosts, AttentionSpec, linear_rule

CHUNK = 64  # the tokens that the recurrence takes at a time
HEAD_WEIGHTS = ("A_log", "D", "dt_bias")  # one number for each head


@dataclass(frozen=True, kw_only=True)
class MambaSpec(AttentionSpec):
    """Its fused weights are interleaved by group, so each TP rank has whole groups, and normalizes them alone.

    Attributes:
        groups: The heads of a group share a key and a query, which the paper calls B and C, and one norm.
        state_size: The width of a key. A head's state is a matrix of `state_size x head_dim`.
        taps: How many tokens the convolution reads.
        in_fp32: Those of `HEAD_WEIGHTS` that are held and saved in fp32, whatever the model's dtype.
    """

    heads: int
    head_dim: int
    groups: int
    state_size: int
    taps: int
    conv_bias: bool = True
    in_fp32: frozenset[str] = frozenset()

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def convolved(self) -> tuple[int, ...]:
        """The widths of the values, the keys and the queries."""
        return self.width, self.groups * self.state_size, self.groups * self.state_size

    @property
    def projected(self) -> tuple[int, ...]:
        """The widths of the gate, of what is convolved, and of the time steps."""
        return self.width, *self.convolved, self.heads

    def costs(self, hf: Any, tp: int = 1) -> AttentionCosts:
        channels, state = sum(self.convolved), self.width * self.state_size
        recurrence = 2 * state + CHUNK * self.heads * (self.state_size + self.head_dim)
        return AttentionCosts(
            token=hf.hidden_size * (sum(self.projected) + self.width) + channels * self.taps + recurrence,
            saved=(2 * channels + 7 * self.width) // tp,
            state=2 * state + channels * self.taps,  # the state is in fp32
        )

    def divided_by_tp(self, hf: Any, tp: int) -> dict[str, int]:
        return {"groups of Mamba heads": self.groups}

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        by_channel: dict[str, Any] = {"dim": 0, "parts": self.convolved, "groups": self.groups}
        return [
            linear_rule("self_attention.linear_in", 0, "mixer.in_proj", parts=self.projected, groups=self.groups),
            WeightRule("self_attention.conv_weight", ["mixer.conv1d.weight"], **by_channel),
            WeightRule("self_attention.conv_bias", ["mixer.conv1d.bias"], **by_channel),
            *(WeightRule(f"self_attention.{name}", [f"mixer.{name}"], 0) for name in HEAD_WEIGHTS),
            WeightRule("self_attention.norm_weight", ["mixer.norm.weight"], 0),
            linear_rule("self_attention.linear_out", 1, "mixer.out_proj"),
        ]
