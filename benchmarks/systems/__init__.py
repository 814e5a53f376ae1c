"""The systems whose policy update is timed. Each imports its packages only in the process that runs it."""

from importlib import import_module

from benchmarks.systems.base import Setup, System

_CLASSES = {
    "ours": ("ours", "Ours"),
    "trl": ("trl_trainer", "TRL"),
    "megatron": ("stock_megatron", "StockMegatron"),
    "transformers": ("plain_transformers", "PlainTransformers"),
}
NAMES = tuple(_CLASSES)


def load_system(name: str, setup: Setup) -> System:
    module, cls = _CLASSES[name]
    return getattr(import_module(f"{__name__}.{module}"), cls)(setup)
