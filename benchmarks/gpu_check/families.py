"""The families with kernels of their own, on the device, against transformers on the CPU in fp32."""

import math
import tempfile
from typing import Any

import torch

from benchmarks.agreement import largest_error
from benchmarks.gpu_check.training import worker_gradient
from megatron_rl import Sample
from megatron_rl.device import select_device
from megatron_rl.kernels.sets import choose_kernels
from tests.support import recent, reference, sparse

# A short group, and a tree whose stem is longer than the windows and than a recurrence's chunk.
_SAMPLES = recent.tree_samples()[5:]


def _sft(logprobs: torch.Tensor, sample: Sample) -> torch.Tensor:
    return -reference.chosen(logprobs, sample)


def family_errors(name: str, path: str, device: str, dtype: str, **sections: Any) -> tuple[float, float]:
    """Return the largest error of a tensor's gradient in a worker, and in transformers at the same precision."""
    samples = recent.with_routes(_SAMPLES, path)
    found = worker_gradient(path, samples, device, dtype, packing={"max_tokens": 128}, **sections)
    wanted, theirs = (recent.gradient(name, path, samples, one, _sft) for one in (torch.float32, getattr(torch, dtype)))
    wanted = {key: one for key, one in wanted.items() if key in found or one.any()}
    return largest_error(found, wanted)[0], largest_error({key: theirs[key] for key in wanted}, wanted)[0]


def main_cases() -> list[str]:
    return [name for name, case in recent.cases().items() if case.main]


def precision(name: str) -> str:
    """In bf16, rounding changes which keys an indexer chooses, and the gradient then has no reference."""
    return "float32" if hasattr(recent.cases()[name].config(), "index_topk") else "bfloat16"


def check_case(name: str, device: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return family_errors(name, recent.save_case(folder, name), device, precision(name))


def sparse_attention(device: str, dtype: str, tiny: bool) -> float:
    """The indexer's choice, and attention over the chosen keys at GLM-5's sizes."""
    kernels, kind = choose_kernels(select_device(device).place).sparse, getattr(torch, dtype)
    sizes = {} if tiny else {"heads": 64, "queries": 64, "count": 2048, "widths": (512, 64)}
    wrong = sparse.wrong_choices(kernels, kind, device=device)
    return math.inf if wrong else sparse.attention_error(kernels, kind, device=device, **sizes)
