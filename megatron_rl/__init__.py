"""RL post-training on Megatron-Core. Importing this package starts nothing and loads neither Megatron nor Ray."""

from megatron_rl.advantages import group_advantages
from megatron_rl.bridges.tokenizer import check_tokenizers
from megatron_rl.config import WorkerConfig
from megatron_rl.dispatch import dispatch_collect
from megatron_rl.errors import DamagedError, InputError, LossError, RolloutError, WorkerError
from megatron_rl.group import WorkerGroup
from megatron_rl.packing.validate import check_samples
from megatron_rl.sample import Sample, TopK
from megatron_rl.worker import MegatronWorker

__all__ = [
    "DamagedError",
    "InputError",
    "LossError",
    "MegatronWorker",
    "RolloutError",
    "Sample",
    "TopK",
    "WorkerConfig",
    "WorkerError",
    "WorkerGroup",
    "check_samples",
    "check_tokenizers",
    "dispatch_collect",
    "group_advantages",
]
