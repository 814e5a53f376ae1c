"""Gemma 3 and Gemma 4, alone and with towers."""

import transformers

from tests.support.models import VOCAB
from tests.support.recent import COMMON, Case

_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 9, "head_dim": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


def gemma3(**changes):
    rope = {"rope_theta": 500.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    return transformers.Gemma3TextConfig(**COMMON | _ALTERNATING | rope | {"query_pre_attn_scalar": 40} | changes)


def gemma4(**changes):
    options = {
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 2.0,
        "rms_norm_eps": 1e-3,  # a smaller one magnifies rounding
        "use_bidirectional_attention": "vision",
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
        },
    }
    return transformers.Gemma4TextConfig(**COMMON | _ALTERNATING | options | changes)


def _gemma3_with_tower():
    vision = {**_TOWER, "image_size": 32, "vision_use_head": False}
    return transformers.Gemma3Config(text_config=gemma3(), vision_config=vision, mm_tokens_per_image=4)


def _gemma4_with_tower():
    vision = {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 8}
    # This class needs a padding token, whose embedding transformers does not train. So no sample has it.
    text = gemma4(**_MOE, vocab_size=VOCAB + 1, pad_token_id=VOCAB)
    return transformers.Gemma4Config(text_config=text, vision_config=vision)


def _as_if_trained(model):
    for index, layer in enumerate(model.get_decoder().layers):
        layer.self_attn.q_norm.weight *= (
            0.5 * layer.self_attn.head_dim**-0.5
        )  # nothing else scales its attention scores
        layer.layer_scalar.fill_(0.75 + index / 8)


CASES = {
    "gemma3-text": Case(lambda: gemma3(final_logit_softcapping=2.0)),
    "gemma3": Case(_gemma3_with_tower),
    "gemma4-text": Case(lambda: gemma4(attention_k_eq_v=False), _as_if_trained),
    "gemma4-moe": Case(_gemma4_with_tower, _as_if_trained, main=True),
}
