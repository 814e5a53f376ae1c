"""Tiny random models, saved as real checkpoints, and ragged samples for them."""

import copy
import random

import torch
import transformers

from megatron_rl import Sample

VOCAB = 37  # divides by no TP size

SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.12,
    "bos_token_id": None,
    "eos_token_id": 1,
}
_COMMON = SMALL | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_MOE = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_SIGMOID = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
}
_GLM = {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5}
_MLA = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
_GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "n_routed_experts": 16}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 1.5}

MODELS = {
    "llama": ("llama", {}),
    "llama3-tied": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": {**_LLAMA3, "original_max_position_embeddings": 16}},
    ),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "qwen2": ("qwen2", {}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_parameters": _YARN}),
    "qwen3-tied": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3-5-layers": ("qwen3", {"head_dim": 16, "num_hidden_layers": 5, "tie_word_embeddings": True}),
    "moe": ("qwen3_moe", _MOE),
    "moe-tied": ("qwen3_moe", {**_MOE, "tie_word_embeddings": True}),
    "moe-mixed": ("qwen3_moe", {**_MOE, "norm_topk_prob": False, "mlp_only_layers": [0, 3]}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2-moe": ("qwen2_moe", {**_MOE, "head_dim": 8, "norm_topk_prob": False, "shared_expert_intermediate_size": 24}),
    "granite": ("granitemoe", {"num_local_experts": 4, "tie_word_embeddings": True, **_GRANITE}),
    "glm": ("glm4_moe", {**_SIGMOID, **_GLM}),
    "deepseek": (
        "deepseek_v3",
        {
            **_SIGMOID,
            **_MLA,
            **_GROUPS,
            "q_lora_rank": 20,
            "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "deepseek-lite": ("deepseek_v3", {**_SIGMOID, **_MLA, "n_group": 2, "q_lora_rank": None, "rope_interleave": False}),
}


def save_model(folder, name, seed=0, critic=False, **changes):
    model_type, options = MODELS[name]
    config = transformers.AutoConfig.for_model(
        **copy.deepcopy({"model_type": model_type, **_COMMON, **options, **changes})
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        config.num_labels = 1 if critic else config.num_labels
        cls = transformers.AutoModelForTokenClassification if critic else transformers.AutoModelForCausalLM
        model = cls.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide a swap
                parameter.add_(0.2 * torch.randn_like(parameter))
        for buffer_name, buffer in model.named_buffers():
            if buffer_name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
    model.save_pretrained(folder)
    return str(folder)


def save_with_fp32_routers(folder, name, seed=0):
    """Save a DeepSeek or a GLM in bf16 as transformers does, which leaves the routers in fp32."""
    save_model(folder, name, seed)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def make_samples(seed=0, vocab=VOCAB):
    """Shuffled groups and lone samples, with masks, a one-token response, a zero advantage and an untrained sample."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(vocab) for _ in range(count)]

    samples = []
    for group, (prompt_length, lengths) in enumerate(
        [(7, [5, 1, 9, 3]), (1, [4, 6]), (11, [2]), (4, [8, 7, 3]), (3, [12])]
    ):
        prompt = tokens(prompt_length)
        for length in lengths:
            samples.append(
                Sample(
                    prompt=prompt,
                    response=tokens(length),
                    loss_mask=[1] + [rng.random() < 0.7 for _ in range(length - 1)] if length > 5 else None,
                    advantages=[rng.uniform(-1.5, 1.5) for _ in range(length)] if length % 2 else rng.uniform(-2, 2),
                    old_logprobs=[rng.gauss(-3.8, 0.5) for _ in range(length)],
                    rollout_logprobs=[rng.gauss(-3.8, 0.5) for _ in range(length)],
                    group=group,
                )
            )
    samples[3] = samples[3].replace(advantages=0.0)
    samples[9] = samples[9].replace(loss_mask=[0, 0, 0])
    samples[7] = samples[7].replace(loss_mask=[0, 0, 1, 1, 0, 1, 0, 0])
    rng.shuffle(samples)
    return samples
