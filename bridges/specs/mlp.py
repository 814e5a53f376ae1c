"""Dense MLPs and experts."""

from typing import Literal, NamedTuple

from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.specs.base import linear_rule


class MLPSpec(NamedTuple):
    """What all the MLPs and experts of a model have in common.

    Attributes:
        activation: `silu` and `gelu_tanh` multiply an up projection. `relu2`, the square of ReLU, has no gate.
        limit: For gpt-oss's SwiGLU, `(up + 1) * gate * sigmoid(alpha * gate)`: the bound of the gate and of `up`.
            The rows of its gate and of its up projection take turns in one matrix.
        bias: Whether the router and both projections of a routed expert have biases.
        latent: The width in which the routed experts work, if it is not the hidden size.
        fp32_router: Whether the router's weight stays in fp32 in a bf16 model.
    """

    activation: Literal["silu", "gelu_tanh", "relu2"] = "silu"
    limit: float | None = None
    alpha: float = 1.0
    bias: bool = False
    latent: int | None = None
    fp32_router: bool = False

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def matrices(self) -> int:
        return 3 if self.is_gated else 2

    @property
    def needs_grouped_experts(self) -> bool:
        """Whether Megatron's sequential experts cannot compute it."""
        return self.bias or self.limit is not None

    def weight_rules(self, has_experts: bool) -> list[WeightRule]:
        """Both kinds of MLP have rules, since a bridge may choose the other. The layer's own come last, and count."""
        dense, sparse = self._projections("mlp", "mlp"), self._sparse_rules()
        return dense + sparse if has_experts else sparse + dense

    def _projections(self, module: str, hf_module: str) -> list[WeightRule]:
        first, second = gated_rules(module, hf_module)
        if self.limit is not None:
            return [linear_rule(f"{module}.linear_fc1", 0, f"{hf_module}.gate_up_proj"), second]
        return [first if self.is_gated else first._replace(hf_names=first.hf_names[1:], parts=(1,)), second]

    def _sparse_rules(self) -> list[WeightRule]:
        first, second = self._projections("mlp.experts", "mlp.experts.{expert_id}")
        rules = [
            WeightRule(
                "mlp.router.weight", ["mlp.gate.weight"], lora="router", aliases=["gate.weight", "router.weight"]
            ),
            WeightRule("mlp.router.expert_bias", ["mlp.gate.e_score_correction_bias"]),
            first._replace(aliases=["experts.gate_up_proj" if self.is_gated else "experts.up_proj"]),
            second._replace(aliases=["experts.down_proj"]),
            *self._projections("mlp.shared_experts", "mlp.shared_expert"),
            WeightRule("mlp.shared_experts.gate_weight", ["mlp.shared_expert_gate.weight"], lora="gate"),
        ]
        if self.latent:
            rules += [linear_rule(name, None, name) for name in ("mlp.fc1_latent_proj", "mlp.fc2_latent_proj")]
        if self.bias:
            rules += [_bias_of(rules[0], None), _bias_of(first, 0), _bias_of(second, 0)]
        return rules


def gated_rules(module: str, hf_module: str) -> list[WeightRule]:
    return [
        linear_rule(f"{module}.linear_fc1", 0, f"{hf_module}.gate_proj", f"{hf_module}.up_proj", parts=(1, 1)),
        linear_rule(f"{module}.linear_fc2", 1, f"{hf_module}.down_proj"),
    ]


def _bias_of(rule: WeightRule, dim: int | None) -> WeightRule:
    name, *hf_names = (one.removesuffix("weight") + "bias" for one in (rule.name, *rule.hf_names))
    return WeightRule(name, hf_names, dim, rule.parts)


_GATE_UP, _DOWN = gated_rules("mlp.experts", "mlp.experts.{expert_id}")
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
