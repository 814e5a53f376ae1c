"""The optimizer's algorithm, schedule and clipping, which are the same on every backend."""

import math
from typing import Any

import torch

from megatron_rl.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, steps_done: int) -> float:
    if steps_done < config.warmup_steps:
        return config.lr * (steps_done + 1) / config.warmup_steps
    if config.decay_steps is None:
        return config.lr
    progress = min((steps_done - config.warmup_steps) / config.decay_steps, 1.0)
    remaining = 1 - progress if config.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.min_lr + (config.lr - config.min_lr) * remaining


def torch_optimizer(config: OptimizerConfig) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    if config.name == "adamw":
        return torch.optim.AdamW, {"betas": config.betas, "eps": config.eps, "fused": True}
    return torch.optim.SGD, {"momentum": config.momentum}


def clip_factor(config: OptimizerConfig, norm: float) -> float:
    return config.clip_grad / (norm + 1e-6) if config.clip_grad and norm > config.clip_grad else 1.0
