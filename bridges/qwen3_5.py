"""Qwen3.5, whose types Qwen3.6 also has. Only the language model is trained.

Its RoPE has three positions for each token of an image. In text they are equal, and it is the ordinary RoPE.
"""

from typing import Any

from megatron_rl.bridges.family import MoEFamily
from megatron_rl.bridges.qwen3_next import DeltaNetHybrid
from megatron_rl.bridges.specs.delta_net import DeltaNetSpec


class Qwen35Text(DeltaNetHybrid):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    bridge = "qwen3"
    delta_net = DeltaNetSpec()


class Qwen35MoEText(Qwen35Text, MoEFamily):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    bridge = "qwen3_moe"

    @property
    def experts(self) -> int:
        return self.hf.num_experts

    @property
    def shared_width(self) -> int:
        return self.hf.shared_expert_intermediate_size

    def supported(self) -> dict[str, tuple[Any, ...]]:
        """transformers ignores these options of Qwen3-Next."""
        ignored = {"norm_topk_prob": (None, True), "mlp_only_layers": (None, []), "decoder_sparse_step": (None, 1)}
        return super().supported() | ignored

    def megatron_options(self) -> dict[str, Any]:
        return super().megatron_options() | {"ffn_hidden_size": self.expert_width}  # no layer has a dense MLP


class Qwen35(Qwen35Text):
    model_type = "qwen3_5"
    architecture = "Qwen3_5ForConditionalGeneration"


class Qwen35MoE(Qwen35MoEText):
    model_type = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"
