"""DRAFT."""

from megatron_rl.bridges.family import Family


class Qwen3Next(Family):
    model_type = "qwen3_next"
