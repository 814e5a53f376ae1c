"""DRAFT."""

from megatron_rl.bridges.family import Family


class DeepSeekV32(Family):
    model_type = "deepseek_v32"
