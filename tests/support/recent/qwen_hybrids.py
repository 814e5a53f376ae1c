"""Qwen3-Next and Qwen3.5."""

import torch
import transformers
from safetensors.torch import save_file

from tests.support.recent import COMMON, Case, stored

TEXT = COMMON | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rms_norm_eps": 1e-2,  # the norm would magnify the rounding of a head whose output is near 0
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
MULTIMODAL_ROPE = ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 24}
MOE_TEXT = {name: value for name, value in (TEXT | EXPERTS).items() if name != "intermediate_size"}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
VISION |= {"num_position_embeddings": 4, "patch_size": 2}


def remember_longer(model):
    """As transformers initializes it, the state fades within a token or two, and a lost one would hardly show."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-5, 0, len(parameter))[torch.randperm(len(parameter))])
        elif "conv1d" in name:
            parameter.normal_(std=0.5)


def qwen3_next():
    return transformers.Qwen3NextConfig(**TEXT, **EXPERTS, rope_parameters=dict(ROPE), mlp_only_layers=[2])


def qwen3_5_text(**changes):
    return transformers.Qwen3_5TextConfig(**TEXT | changes, rope_parameters=dict(MULTIMODAL_ROPE))


def qwen3_5_moe_text(**changes):
    return transformers.Qwen3_5MoeTextConfig(**MOE_TEXT | changes, rope_parameters=dict(MULTIMODAL_ROPE))


def qwen3_5():
    text = qwen3_5_text(tie_word_embeddings=True)
    return transformers.Qwen3_5Config(text_config=text.to_dict(), vision_config=VISION, tie_word_embeddings=True)


def qwen3_5_moe():
    """It has few recurrent heads and layers, since Triton's interpreter takes them one at a time."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text = qwen3_5_moe_text(**heads, layer_types=["linear_attention", "full_attention"] * 2)
    return transformers.Qwen3_5MoeConfig(text_config=text.to_dict(), vision_config=VISION)


def add_predictor(folder):
    """Even where the model's own experts are stacked, the prediction layer's may be separate."""
    predictor = {"mtp.fc.weight": (32, 64), "mtp.layers.0.mlp.experts.0.gate_proj.weight": (16, 32)}
    added = {name: torch.linspace(-1, 1, rows * columns).view(rows, -1) for name, (rows, columns) in predictor.items()}
    save_file(stored(folder) | added, folder / "model.safetensors", {"format": "pt"})


def as_bf16_release(folder):
    """Such a release has its experts stacked, and two weights in fp32. The FP8 ones have separate experts."""
    tensors = stored(folder)
    for block in {name.partition(".experts.")[0] for name in tensors if ".experts." in name and "mtp" not in name}:
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{block}.experts.{at}.{one}_proj.weight") for at in range(EXPERTS["num_experts"])]
            )
            for one in ("gate", "up", "down")
        )
        tensors |= {f"{block}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{block}.experts.down_proj": down}
    in_fp32 = ("A_log", "linear_attn.norm.weight")
    tensors = {name: one if name.endswith(in_fp32) else one.bfloat16() for name, one in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


CASES = {
    "qwen3_next": Case(qwen3_next, remember_longer, add_predictor),
    "qwen3_5_text": Case(lambda: qwen3_5_text(linear_conv_kernel_dim=3, linear_num_value_heads=4), remember_longer),
    "qwen3_5_moe_text": Case(qwen3_5_moe_text, remember_longer),
    "qwen3_5": Case(qwen3_5, remember_longer, add_predictor),
    "qwen3_5_moe": Case(qwen3_5_moe, remember_longer, add_predictor, main=True),
}
