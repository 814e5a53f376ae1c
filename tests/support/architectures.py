"""Tiny random checkpoints of many of transformers' architectures, and their gradients by transformers' eager code."""

import copy
import math

import torch
import transformers

from tests.support import reference
from tests.support.models import VOCAB, make_samples

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size n_embd d_model word_embed_proj_dim emb_dim attention_hidden_size lru_width hidden_dim",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim ffn_hidden_size d_inner dff intermediate_size_mlp",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k linear_num_key_heads",
    8: "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim rotary_dim "
    "mamba_d_head mamba_n_heads mamba_head_dim mamba_num_heads mamba_d_state ssm_state_size state_size global_head_dim "
    "hidden_size_per_layer_input query_pre_attn_scalar",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank "
    "mamba_chunk_size chunk_size moe_shared_expert_intermediate_size",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups eos_token_id bos_token_id",
    6: "sliding_window attention_chunk_size",
    512: "max_position_embeddings n_positions",
    0.15: "initializer_range",
    3.0: "final_logit_softcapping attn_logit_softcapping",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# In random weights, some head of Gated DeltaNet gives nearly zero, and the norm after it magnifies the rounding. At the
# usual epsilon, transformers' own fp32 gradient may be further from the fp64 one than the tolerance.
_GATED_DELTA_NET = {"rms_norm_eps": 1e-2}
_CHANGES = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _GATED_DELTA_NET),
    "gemma3_text": _ALTERNATING,
    "llama4_text": {"floor_scale": 32},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "mamba2": {"num_heads": 8},
    "opt": {"word_embed_proj_dim": 16},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
}
_TOWERS = {
    "gemma3": ("gemma3_text", {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
    "qwen3_5": (
        "qwen3_5_text",
        {"hidden_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2},
    ),
}


def _options(name, changes):
    default = transformers.CONFIG_MAPPING[name]().to_dict()
    options = {key: size for key, size in _SIZE_OF.items() if default.get(key) is not None}
    options |= {"pad_token_id": 0} if "pad_token_id" in default else {}
    options |= {"num_key_value_heads": 4} if "kv_lora_rank" in options else {}
    return copy.deepcopy(options | _CHANGES.get(name, {}) | changes)


def _class(name):
    return transformers.AutoModelForImageTextToText if name in _TOWERS else transformers.AutoModelForCausalLM


def _as_if_trained(model):
    """Move the weights whose first values would magnify fp32's rounding past the tolerance, in transformers too."""
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.dt_bias"):  # or else the state is forgotten within a token, and goes untested
            parameter -= 5
        if name.endswith("q_norm.weight") and model.config.model_type == "gemma4_text":
            parameter *= len(parameter) ** -0.5  # nothing else scales its attention scores


def save_architecture(folder, name, seed=0, save=None, **changes):
    """`name` is a `model_type`. `save` has arguments for `save_pretrained`."""
    if name in _TOWERS:
        text, tower = _TOWERS[name]
        options = {"text_config": _options(text, changes), "vision_config": {**tower, "intermediate_size": 16}}
        options |= {"mm_tokens_per_image": 4} if name == "gemma3" else {}
    else:
        options = _options(name, changes)
    config = transformers.CONFIG_MAPPING[name](**options)
    with torch.device("meta"):
        assert _class(name).from_config(copy.deepcopy(config)).num_parameters() < 3e6
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = _class(name).from_config(config, dtype=torch.float32)
        for parameter in model.parameters():  # so that no bias, sink or norm weight has a value that hides a mistake
            parameter += 0.05 * torch.randn_like(parameter)
        _as_if_trained(model)
    model.save_pretrained(folder, **save or {})
    return str(folder)


def load(path, dtype=torch.float32):
    name = transformers.AutoConfig.from_pretrained(path).model_type
    model = reference.as_served(_class(name).from_pretrained(path, dtype=dtype, attn_implementation="eager"))
    model._weight_conversions = None  # it is saved under the usual names, whichever it was loaded from
    return model


def gradient(model, samples, token_loss=reference.clipped_surrogate):
    """Return the gradient of the token mean under checkpoint names. It takes the place of the model's weights."""
    losses = [token_loss(reference.distribution(model, sample), sample) for sample in samples]
    reference.reduce(losses, samples, "token_mean").backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for buffer in model.buffers():
        buffer.zero_()
    return reference.as_checkpoint(model)


def assert_whole_close(actual, wanted, tolerance=reference.TOLERANCE):
    """The whole gradient is within the tolerance, and no small tensor is far off behind the large ones."""
    assert actual.keys() == wanted.keys()
    errors = {name: float((actual[name].double() - want.double()).norm()) for name, want in wanted.items()}
    whole = reference.norm(wanted)
    assert math.hypot(*errors.values()) <= tolerance * whole, f"off by {math.hypot(*errors.values()) / whole:.1e}"
    for name, error in errors.items():
        assert error <= 10 * tolerance * max(float(wanted[name].norm()), 1e-3 * whole), name
    return math.hypot(*errors.values()) / whole


def bf16_errors(path, samples, found):
    """Return how far `found`, a gradient of SFT's loss, and transformers' own in bf16 are from the one in fp32."""
    wanted, half = (
        gradient(load(path, dtype), samples, lambda logprobs, sample: -reference.chosen(logprobs, sample))
        for dtype in (torch.float32, torch.bfloat16)
    )
    errors = ({name: one[name].float() - want for name, want in wanted.items()} for one in (found, half))
    return [reference.norm(error) / reference.norm(wanted) for error in errors]


def forked_samples():
    """The usual samples, and three whose responses fork after a stem that is longer than any window."""
    samples = make_samples()
    first = max(samples, key=lambda sample: len(sample.response))
    stem = torch.cat([first.response, first.response.flip(0)]).tolist()
    for at, ending in enumerate(([3, 9, 4], [3, 8], [7])):
        samples.append(type(first)(prompt=first.prompt, response=stem + ending, advantages=at - 0.8, group=9))
    return [sample.replace(old_logprobs=None, rollout_logprobs=None) for sample in samples[-3:]] + samples[:-3]
