"""Qwen3.5, whose types Qwen3.6 also has. Only the language model is trained.

Its RoPE has three positions for each token of an image. In text they are equal, and it is the ordinary RoPE.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from megatron_rl.bridges.family import MoEFamily
from megatron_rl.bridges.form import Form
from megatron_rl.bridges.qwen3_next import DeltaNetHybrid
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.specs.delta_net import DeltaNetSpec
from megatron_rl.bridges.stacking import stack_experts

_TEXT = Form(towers=("visual",), predictors=("mtp",))
_MULTIMODAL = replace(_TEXT, body="model.language_model.", modules="model.language_model.")


class Qwen35Text(DeltaNetHybrid):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    bridge = "qwen3"
    form = _TEXT
    delta_net = DeltaNetSpec()


class Qwen35MoEText(Qwen35Text, MoEFamily):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    bridge = "qwen3_moe"
    _stacks_experts = False

    def fit_to(self, stored: Mapping[str, Stored]) -> None:
        """The bf16 releases have all of a layer's experts in one tensor. The FP8 ones have a tensor for each."""
        super().fit_to(stored)
        trained = (name for name in stored if not self.form.is_outside(name))
        self._stacks_experts = any(name.endswith(".experts.gate_up_proj") for name in trained)

    def as_saved(self, buckets: Iterable[Mapping[str, Tensor]]) -> Iterable[Mapping[str, Tensor]]:
        return stack_experts(buckets, self.experts) if self._stacks_experts else buckets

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
    form = _MULTIMODAL


class Qwen35MoE(Qwen35MoEText):
    model_type = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"
    form = _MULTIMODAL
