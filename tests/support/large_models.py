"""The architectures of six large models, as folders that hold only a config.json."""

import json

_QWEN = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_SIGMOID = {"first_k_dense_replace": 3, "n_shared_experts": 1, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5}
_SIGMOID |= {"num_nextn_predict_layers": 1, "norm_topk_prob": True}


def _sizes(layers, hidden, heads, dense, expert):
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "moe_intermediate_size"
    return dict(zip(names, (layers, hidden, heads, dense, expert), strict=True), tie_word_embeddings=False)


ARCHITECTURES = {
    "Qwen/Qwen3-30B-A3B": _QWEN | _sizes(48, 2048, 32, 6144, 768),
    "Qwen/Qwen3-235B-A22B": _QWEN | _sizes(94, 4096, 64, 12288, 1536),
    "zai-org/GLM-4.5": {
        "model_type": "glm4_moe",
        **_SIGMOID,
        **_sizes(92, 5120, 96, 12288, 1536),
        "vocab_size": 151552,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "n_routed_experts": 160,
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
    },
    "deepseek-ai/DeepSeek-V3": {
        "model_type": "deepseek_v3",
        **_SIGMOID,
        **_sizes(61, 7168, 128, 18432, 2048),
        "vocab_size": 129280,
        "num_key_value_heads": 128,
        "n_routed_experts": 256,
        "n_group": 8,
        "topk_group": 4,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
    "Qwen/Qwen3.5-397B-A17B": {
        "model_type": "qwen3_5_moe",
        "tie_word_embeddings": False,
        "text_config": {
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 60,
            "hidden_size": 4096,
            "vocab_size": 248320,
            "num_attention_heads": 32,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 64,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "moe_intermediate_size": 1024,
            "shared_expert_intermediate_size": 1024,
        },
    },
    "openai/gpt-oss-120b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 36,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "vocab_size": 201088,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}


def save_architectures(root, **changes):
    """In `root`, each hub name is then the path of a folder."""
    for name, architecture in ARCHITECTURES.items():
        (root / name).mkdir(parents=True)
        text = architecture.get("text_config")
        changed = architecture | ({"text_config": text | changes} if text else changes)
        (root / name / "config.json").write_text(json.dumps(changed))
    return root
