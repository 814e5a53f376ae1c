"""Dense MLPs and experts."""

from typing import Literal, NamedTuple

from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.specs.base import linear_rule


class MLPSpec(NamedTuple):
    """What all the MLPs and experts of a model have in common.

    Attributes:
        activation: `silu` and `gelu_tanh` multiply an up projection. `relu2`, the square of ReLU, has no gate.
        limit: For gpt-oss's SwiGLU, `(up + 1) * gate * sigmoid(alpha * gate)`: the bound of the gate and of `up`.
        bias: Whether the router and both projections of a routed expert have biases.
        latent: The width in which the routed experts work, if it is not the hidden size.
    """

    activation: Literal["silu", "gelu_tanh", "relu2"] = "silu"
    limit: float | None = None
    alpha: float = 1.0
    bias: bool = False
    latent: int | None = None

    @property
    def matrices(self) -> int:
        return 2 if self.activation == "relu2" else 3

    def weight_rules(self, has_experts: bool) -> list[WeightRule]:
        """Both kinds of MLP have rules, since a bridge may choose the other. The layer's own come last, and count."""
        dense = gated_rules("mlp", "mlp")
        return dense + _EXPERTS if has_experts else _EXPERTS + dense


def gated_rules(module: str, hf_module: str) -> list[WeightRule]:
    return [
        linear_rule(f"{module}.linear_fc1", 0, f"{hf_module}.gate_proj", f"{hf_module}.up_proj", parts=(1, 1)),
        linear_rule(f"{module}.linear_fc2", 1, f"{hf_module}.down_proj"),
    ]


_GATE_UP, _DOWN = gated_rules("mlp.experts", "mlp.experts.{expert_id}")
_EXPERTS = [
    WeightRule("mlp.router.weight", ["mlp.gate.weight"], lora="router", aliases=["gate.weight", "router.weight"]),
    WeightRule("mlp.router.expert_bias", ["mlp.gate.e_score_correction_bias"]),
    _GATE_UP._replace(aliases=["experts.gate_up_proj"]),
    _DOWN._replace(aliases=["experts.down_proj"]),
    *gated_rules("mlp.shared_experts", "mlp.shared_expert"),
    WeightRule("mlp.shared_experts.gate_weight", ["mlp.shared_expert_gate.weight"], lora="gate"),
]
_PLURAL = {rule.name: list(rule.hf_names) for rule in gated_rules("mlp.shared_experts", "mlp.shared_experts")}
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
