"""DRAFT."""

from megatron_rl.bridges.family import Family


class Gemma4(Family):
    model_type = "gemma4"


class Gemma4Text(Family):
    model_type = "gemma4_text"
