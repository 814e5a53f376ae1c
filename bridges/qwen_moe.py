"""Qwen3-MoE, and Qwen2-MoE with its gated shared expert."""

from typing import Any

from megatron_rl.bridges.family import MoEFamily
from megatron_rl.bridges.windows import WindowedFamily


class Qwen3MoE(WindowedFamily, MoEFamily):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"

    @property
    def follows_layer_types(self) -> bool:
        return False

    @property
    def experts(self) -> int:
        return self.hf.num_experts

    @property
    def normalizes(self) -> bool:
        return bool(self.hf.norm_topk_prob)

    @property
    def sparse_layers(self) -> list[bool]:
        return [
            layer not in self.hf.mlp_only_layers and (layer + 1) % self.hf.decoder_sparse_step == 0
            for layer in range(self.hf.num_hidden_layers)
        ]


class Qwen2MoE(Qwen3MoE):
    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"

    @property
    def follows_layer_types(self) -> bool:
        return True

    @property
    def shared_width(self) -> int:
        return self.hf.shared_expert_intermediate_size

    def megatron_options(self) -> dict[str, Any]:
        return super().megatron_options() | {"moe_shared_expert_gate": True, "add_qkv_bias": self.hf.qkv_bias}
