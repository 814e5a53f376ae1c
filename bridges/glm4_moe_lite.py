"""DRAFT."""

from megatron_rl.bridges.family import Family


class GLM4MoELite(Family):
    model_type = "glm4_moe_lite"
