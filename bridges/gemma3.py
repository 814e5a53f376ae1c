"""DRAFT."""

from megatron_rl.bridges.family import Family


class Gemma3(Family):
    model_type = "gemma3"


class Gemma3Text(Family):
    model_type = "gemma3_text"
