from megatron_rl.losses.base import WeightedSum as WeightedSum
