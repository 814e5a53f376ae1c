"""Granite-MoE: Mixtral with four constant factors, and each layer's experts stacked in two tensors."""

from typing import Any, ClassVar

from megatron_rl.bridges.family import Multipliers
from megatron_rl.bridges.mixtral import Mixtral


class GraniteMoE(Mixtral):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    bridge = "mixtral"
    weight_names: ClassVar = {
        "router.weight": ["block_sparse_moe.router.layer.weight"],
        "experts.linear_fc1.weight": ["block_sparse_moe.input_linear.weight"],
        "experts.linear_fc2.weight": ["block_sparse_moe.output_linear.weight"],
    }

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers(self.hf.embedding_multiplier, self.hf.residual_multiplier, 1 / self.hf.logits_scaling)

    def supported(self) -> dict[str, tuple[Any, ...]]:
        return super().supported() | {"sliding_window": (None,)}

    def megatron_options(self) -> dict[str, Any]:
        return super().megatron_options() | {"softmax_scale": self.hf.attention_multiplier}
