"""DRAFT."""

from megatron_rl.bridges.family import Family


class KimiK2(Family):
    model_type = "kimi_k2"


class KimiK25(Family):
    model_type = "kimi_k25"
