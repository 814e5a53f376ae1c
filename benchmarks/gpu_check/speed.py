"""Time the `gpu-*` workloads on randomly initialized models."""

import gc
import statistics
from contextlib import closing
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.floor import cpu_name, matrix_rate, necessary_flops
from benchmarks.isolated import peak_bytes, reset_peak
from benchmarks.systems import load_system
from benchmarks.systems.base import Setup
from benchmarks.workloads import make_workload, shortened

WORKLOADS = ("gpu-grouped", "gpu-unshared")
_QWEN3 = {"vocab_size": 151936, "hidden_size": 2048, "head_dim": 128, "intermediate_size": 6144}
# The shape of Qwen3-1.7B, and three layers of Qwen3-30B-A3B.
MODELS: dict[str, dict[str, Any]] = {
    "dense": _QWEN3
    | {"model_type": "qwen3", "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"tie_word_embeddings": True},
    "moe": _QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "num_attention_heads": 32, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
_TINY = {"vocab_size": 64, "hidden_size": 32, "head_dim": 8, "intermediate_size": 32, "num_hidden_layers": 2}
_TINY |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TINY_DIVISOR = 256
_HOPPER_BF16 = 989.4e12  # dense, as NVIDIA states it for the SXM cards


class Timing(NamedTuple):
    seconds: float
    tokens: int
    flops: int
    peak_bytes: int
    grad_norm: float


def describe(device: str, dtype: str) -> tuple[str, float, str]:
    """Return the hardware, its FLOPs per second, and where that rate comes from."""
    name = torch.cuda.get_device_name() if device == "cuda" else cpu_name()
    hardware = f"{name}, torch {torch.__version__}"
    if name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200") and dtype == "bfloat16":
        return hardware, _HOPPER_BF16, "the maker's peak"
    return hardware, matrix_rate(8192 if device == "cuda" else 512, device, getattr(torch, dtype)), "the measured rate"


def save_model(name: str, folder: str, device: str, dtype: str, tiny: bool) -> None:
    shape = {key: _TINY.get(key, value) if tiny else value for key, value in MODELS[name].items()}
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**shape), dtype=dtype)
    model.save_pretrained(folder)


def samples_of(workload: str, vocab_size: int, tiny: bool) -> list[dict]:
    return shortened(make_workload(workload, vocab_size), _TINY_DIVISOR if tiny else 1)


def time_system(name: str, setup: Setup, tiny: bool, repeats: int) -> dict[str, Timing]:
    """Return each workload's median update, after one to warm up."""
    gc.collect()
    on_gpu, timings = setup.device == "cuda", {}
    vocab_size = transformers.AutoConfig.from_pretrained(setup.model).vocab_size
    torch.cuda.empty_cache()
    left_over = torch.cuda.memory_allocated()
    with closing(load_system(name, setup)) as system:
        for workload in WORKLOADS:
            samples = samples_of(workload, vocab_size, tiny)
            torch.cuda.reset_peak_memory_stats() if on_gpu else reset_peak()
            _, *updates = (system.update(samples) for _ in range(1 + repeats))
            timings[workload] = Timing(
                seconds=statistics.median(update.seconds for update in updates),
                tokens=sum(len(sample["prompt"]) + len(sample["response"]) for sample in samples),
                flops=necessary_flops(setup.model, samples),
                peak_bytes=torch.cuda.max_memory_allocated() - left_over if on_gpu else peak_bytes(),
                grad_norm=updates[-1].grad_norm,
            )
    return timings
