"""From rewards to advantages. These run on the driver, on the whole rollout, so no layout can change them."""

from megatron_rl.advantages.batch import AdvantageBatch
from megatron_rl.advantages.groups import group_advantages, opmd_advantages, rloo_advantages
from megatron_rl.advantages.kl import KLPenalty
from megatron_rl.advantages.tokens import distillation_advantages, gae, reinforce_pp_advantages, whiten

__all__ = [
    "AdvantageBatch",
    "KLPenalty",
    "distillation_advantages",
    "gae",
    "group_advantages",
    "opmd_advantages",
    "reinforce_pp_advantages",
    "rloo_advantages",
    "whiten",
]
