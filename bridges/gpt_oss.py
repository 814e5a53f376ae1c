"""gpt-oss: sinks, a window in alternate layers, and experts with biases and a clamped SwiGLU."""

from typing import Any, ClassVar

from megatron_rl.bridges.family import MoEFamily
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.bridges.specs.mlp import MLPSpec
from megatron_rl.bridges.windows import WindowedFamily


class GptOss(WindowedFamily, MoEFamily):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    bridge = "mixtral"
    weight_names: ClassVar = {
        "mlp.router.weight": ["mlp.router.weight"],
        "mlp.router.bias": ["mlp.router.bias"],
        "mlp.experts.linear_fc1.weight": ["mlp.experts.gate_up_proj"],
        "mlp.experts.linear_fc1.bias": ["mlp.experts.gate_up_proj_bias"],
        "mlp.experts.linear_fc2.weight": ["mlp.experts.down_proj"],
        "mlp.experts.linear_fc2.bias": ["mlp.experts.down_proj_bias"],
    }

    @property
    def expert_width(self) -> int:
        return self.hf.intermediate_size

    @property
    def mlp_spec(self) -> MLPSpec:
        return MLPSpec(limit=self.hf.swiglu_limit, alpha=self.hf.swiglu_alpha, bias=True)

    def layer(self, index: int) -> LayerSpec:
        attention = GroupedQuerySpec(window=self.windows[index], sinks=True, output_bias=self.hf.attention_bias)
        return LayerSpec(attention, "experts")

    def weight_rules(self) -> list[WeightRule]:
        rules = super().weight_rules()
        return [rule._replace(transposed=rule.per_expert and rule.name.endswith(".weight")) for rule in rules]

    def supported(self) -> dict[str, tuple[Any, ...]]:
        return super().supported() | {"attention_bias": (True, False)}

    def megatron_options(self) -> dict[str, Any]:
        return super().megatron_options() | {"add_qkv_bias": self.hf.attention_bias}
