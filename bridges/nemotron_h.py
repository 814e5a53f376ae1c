"""DRAFT."""

from megatron_rl.bridges.family import Family


class NemotronH(Family):
    model_type = "nemotron_h"
