"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is only one of Mamba-2, attention, an MLP, or experts."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from megatron_rl.bridges.form import Form
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.sigmoid_moe import SigmoidMoE
from megatron_rl.bridges.specs.base import NoAttention
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.bridges.specs.mamba import HEAD_WEIGHTS, MambaSpec
from megatron_rl.bridges.specs.mlp import MLPSpec


class NemotronH(SigmoidMoE):
    """A dense model's config has the options of experts too, at their defaults."""

    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    bridge = "llama"
    form = Form(body="backbone.", embedding="embeddings", norm="norm_f", predictors=("mtp",))
    _in_fp32: frozenset[str] = frozenset()

    def fit_to(self, stored: Mapping[str, Stored]) -> None:
        """The bf16 releases differ in which of their small tensors are in fp32."""
        last = {name.partition(".mixer.")[2]: one for name, one in stored.items() if not self.form.is_outside(name)}
        names = last.keys() & {*HEAD_WEIGHTS, "gate.weight"}
        self._in_fp32 = frozenset(name for name in names if last[name].dtype == torch.float32)

    @property
    def sparse_layers(self) -> list[bool]:
        return [kind == "moe" for kind in self.hf.layers_block_type]

    @property
    def experts(self) -> int:
        return self._if_sparse(self.hf.n_routed_experts)

    @property
    def top_k(self) -> int:
        return self._if_sparse(self.hf.num_experts_per_tok)

    @property
    def expert_width(self) -> int:
        return self._if_sparse(self.hf.moe_intermediate_size)

    @property
    def shared_width(self) -> int:
        return self._if_sparse(self.hf.moe_shared_expert_intermediate_size)

    @property
    def mlp_spec(self) -> MLPSpec:
        latent = self.hf.moe_latent_size if self.experts else None
        return MLPSpec(activation="relu2", latent=latent, fp32_router="gate.weight" in self._in_fp32)

    def layer(self, index: int) -> LayerSpec:
        hf, kind = self.hf, self.hf.layers_block_type[index]
        if kind == "full_attention":
            return LayerSpec(GroupedQuerySpec(rotates=False), "none")
        if kind == "linear_attention":
            mamba = MambaSpec(
                heads=hf.mamba_num_heads,
                head_dim=hf.mamba_head_dim,
                groups=hf.n_groups,
                state_size=hf.ssm_state_size,
                taps=hf.conv_kernel,
                conv_bias=hf.use_conv_bias,
                in_fp32=self._in_fp32.intersection(HEAD_WEIGHTS),
            )
            return LayerSpec(mamba, "none")
        return LayerSpec(NoAttention(), "experts" if kind == "moe" else "dense")

    def weight_rules(self) -> list[WeightRule]:
        """Whatever a layer is, the checkpoint calls it `mixer`, and the norm before it `norm`."""
        return [rule._replace(hf_names=[_respelled(name) for name in rule.hf_names]) for rule in super().weight_rules()]

    def supported(self) -> dict[str, tuple[Any, ...]]:
        of_experts = super().supported() | {"n_shared_experts": (1,)} if self.experts else {}
        return of_experts | {
            "hidden_act": (self.options.get("hidden_act"),),  # nothing reads it
            "mlp_hidden_act": ("relu2",),
            "mamba_hidden_act": ("silu",),
            **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), (False,)),
            # transformers applies a limit to a prompt but not while it decodes, and SGLang never does.
            "time_step_limit": ([0.0, math.inf], (0.0, math.inf)),
            # transformers ignores these, so it cannot show what they should do.
            "sliding_window": (None,),
            "block_configs": (None,),
            "residual_in_fp32": (False,),
            "tie_word_embeddings": (False,),
            "is_causal": (None, True),
        }

    def megatron_options(self) -> dict[str, Any]:
        return (super().megatron_options() if self.experts else {}) | {"layernorm_epsilon": self.hf.layer_norm_epsilon}

    def _if_sparse(self, count: int) -> int:
        return count if any(self.sparse_layers) else 0


def _respelled(name: str) -> str:
    name = re.sub(r"^(input|post_attention)_layernorm\.", "norm.", name)
    return re.sub(r"^(self_attn|mlp)\.", "mixer.", name).replace(".shared_expert.", ".shared_experts.")
