"""DRAFT."""

from megatron_rl.bridges.family import Family


class Qwen35(Family):
    model_type = "qwen3_5"


class Qwen35Text(Family):
    model_type = "qwen3_5_text"


class Qwen35MoE(Family):
    model_type = "qwen3_5_moe"


class Qwen35MoEText(Family):
    model_type = "qwen3_5_moe_text"
