"""Gemma 3: windowed and global attention in turn, a GELU MLP, and norms after each as well as before."""

from typing import Any, ClassVar

from megatron_rl.bridges.family import Family, Multipliers
from megatron_rl.bridges.form import Form
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.bridges.specs.mlp import MLPSpec

_LAYER_TYPES = ("sliding_attention", "full_attention")


class Gemma(Family):
    """What Gemma 3 and Gemma 4 have in common."""

    bridge = "qwen3"  # for the norms of the query and the key
    weight_names: ClassVar = {
        "post_attention_layernorm.weight": ["post_attention_layernorm.weight"],
        "pre_mlp_layernorm.weight": ["pre_feedforward_layernorm.weight"],
        "post_mlp_layernorm.weight": ["post_feedforward_layernorm.weight"],
    }

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers(embedding=self.hf.hidden_size**0.5, rounds_embedding=True)

    @property
    def mlp_spec(self) -> MLPSpec:
        return MLPSpec(activation="gelu_tanh")

    @property
    def logit_cap(self) -> float | None:
        return self.hf.final_logit_softcapping

    def attention(self, index: int) -> GroupedQuerySpec:
        kind = self.hf.layer_types[index]
        return GroupedQuerySpec(window=self.hf.sliding_window if kind == "sliding_attention" else None, rope_key=kind)

    def supported(self) -> dict[str, tuple[Any, ...]]:
        return {
            "hidden_activation": ("gelu_pytorch_tanh",),
            "attention_bias": (None, False),
            "attn_logit_softcapping": (None,),
            "layer_types": ([kind if kind in _LAYER_TYPES else "full_attention" for kind in self.hf.layer_types],),
            "is_causal": (None, True),
        }


class Gemma3Text(Gemma):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(index), "dense", post_norms=True)

    def supported(self) -> dict[str, tuple[Any, ...]]:
        return super().supported() | {"use_bidirectional_attention": (None, False)}

    def megatron_options(self) -> dict[str, Any]:
        return {"layernorm_zero_centered_gamma": True, "softmax_scale": self.hf.query_pre_attn_scalar**-0.5}


class Gemma3(Gemma3Text):
    """With a vision tower."""

    model_type = "gemma3"
    architecture = "Gemma3ForConditionalGeneration"
    form = Form(
        body="language_model.model.",
        modules="model.language_model.",
        output_layer="language_model.lm_head.weight",
        towers=("vision_tower", "multi_modal_projector"),
    )

    def supported(self) -> dict[str, tuple[Any, ...]]:
        # transformers ignores the cap in this class alone, so no one meaning can be given to it.
        return super().supported() | {"final_logit_softcapping": (None,)}
