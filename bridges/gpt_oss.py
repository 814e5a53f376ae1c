"""DRAFT."""

from megatron_rl.bridges.family import Family


class GptOss(Family):
    model_type = "gpt_oss"
