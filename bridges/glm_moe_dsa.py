"""DRAFT."""

from megatron_rl.bridges.family import Family


class GLMMoEDSA(Family):
    model_type = "glm_moe_dsa"
