"""The families with kernels of their own, on the device, against transformers on the CPU in fp32."""

import tempfile
from typing import Any

import torch

from benchmarks.agreement import largest_error
from benchmarks.gpu_check.training import worker_gradient
from megatron_rl import Sample
from tests.support import recent, reference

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


def families(device: str, dtype: str) -> float:
    errors = []
    for name in (name for name, case in recent.cases().items() if case.main):
        with tempfile.TemporaryDirectory() as folder:
            errors.append(family_errors(name, recent.save_case(folder, name), device, dtype)[0])
    return max(errors)
