"""RoPE's frequencies from a model's config, in Python's floats, so that no release of torch or device changes them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

ROPE_TYPES = ("default", "llama3")


def rope_frequencies(parameters: Mapping[str, Any], head_width: int) -> Tensor:
    """Return fp32 `[head_width / 2]` on the CPU, for the `rope_parameters` of a transformers config."""
    kind = parameters.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise ValueError(f"True On-Policy mode does not cover RoPE of type {kind!r}.")
    frequencies = [parameters["rope_theta"] ** (-at / head_width) for at in range(0, head_width, 2)]
    if kind == "llama3":
        frequencies = [_llama3(frequency, parameters) for frequency in frequencies]
    return torch.tensor(frequencies, dtype=torch.float32, device="cpu")


def _llama3(frequency: float, parameters: Mapping[str, Any]) -> float:
    """Slow down the pairs that turn few times in the original context, and leave those that turn often."""
    turns = parameters["original_max_position_embeddings"] * frequency / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    if turns <= low:
        return frequency / parameters["factor"]
    if turns >= high:
        return frequency
    kept = (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / parameters["factor"])
