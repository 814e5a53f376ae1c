"""Mistral, and the older families with their sliding windows turned on."""

import transformers

from tests.support.recent import COMMON, Case

_WINDOW = {"use_sliding_window": True, "sliding_window": 11}

CASES = {
    "mistral": Case(lambda: transformers.MistralConfig(**COMMON, head_dim=16, sliding_window=11)),
    "qwen2-windows": Case(lambda: transformers.Qwen2Config(**COMMON, **_WINDOW, max_window_layers=1)),
}
