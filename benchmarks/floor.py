"""The arithmetic that one policy update cannot avoid, and how fast this machine multiplies matrices."""

import re
import time
from pathlib import Path

import torch

from megatron_rl.bridges.registry import read_family


def necessary_flops(model: str, samples: list[dict]) -> int:
    """Count 6 FLOPs per multiplication of the forward pass: in the layers, in attention and in the output layer.

    Each distinct prompt passes through the layers once. A response's last token does not, as it predicts nothing.
    """
    family = read_family(model, "lm")
    # Each stretch of unique tokens: how many tokens precede it, and its own length.
    stretches = [(0, len(prompt)) for prompt in {tuple(sample["prompt"]) for sample in samples}]
    stretches += [(len(sample["prompt"]), len(sample["response"]) - 1) for sample in samples]
    unique = sum(length for _, length in stretches)
    pairs = sum(before * length + length * (length + 1) // 2 for before, length in stretches)
    trained = sum(len(sample["response"]) for sample in samples)
    attention = family.attention_width * family.hf.num_hidden_layers
    head = family.hf.hidden_size * family.hf.vocab_size
    return 6 * (family.active_parameters * unique + attention * pairs + head * trained)


def matrix_rate(size: int = 2048, device: str = "cpu", dtype: torch.dtype = torch.float32) -> float:
    """Return the FLOPs per second of the fastest of ten products of square matrices."""
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        torch.mm(left, right)[0, 0].item()  # reading a value waits for the device
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = found[1] if found else "A CPU without a name"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
