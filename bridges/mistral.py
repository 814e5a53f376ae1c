"""DRAFT."""

from megatron_rl.bridges.family import Family


class Mistral(Family):
    model_type = "mistral"
