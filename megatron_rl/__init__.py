"""RL post-training on Megatron-Core. Importing this package starts nothing and loads neither Megatron nor Ray.

Each name is imported when it is first used, so that `megatron-rl report` need not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "DamagedError": "errors",
    "InputError": "errors",
    "LossError": "errors",
    "MegatronWorker": "worker",
    "RolloutError": "errors",
    "Sample": "sample",
    "TopK": "sample",
    "WorkerConfig": "config",
    "WorkerError": "errors",
    "WorkerGroup": "group",
    "check_samples": "packing.validate",
    "check_tokenizers": "bridges.tokenizer",
    "dispatch_collect": "dispatch",
    "group_advantages": "advantages",
}

if TYPE_CHECKING:
    from megatron_rl.advantages import group_advantages
    from megatron_rl.bridges.tokenizer import check_tokenizers
    from megatron_rl.config import WorkerConfig
    from megatron_rl.dispatch import dispatch_collect
    from megatron_rl.errors import DamagedError, InputError, LossError, RolloutError, WorkerError
    from megatron_rl.group import WorkerGroup
    from megatron_rl.packing.validate import check_samples
    from megatron_rl.sample import Sample, TopK
    from megatron_rl.worker import MegatronWorker
else:

    def __getattr__(name: str) -> object:
        if name in ("advantages", "bridges", "dispatch", "losses"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]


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
