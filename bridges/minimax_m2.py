"""DRAFT."""

from megatron_rl.bridges.family import Family


class MiniMaxM2(Family):
    model_type = "minimax_m2"
