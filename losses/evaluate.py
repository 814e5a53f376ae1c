from megatron_rl.losses.base import evaluate as evaluate
