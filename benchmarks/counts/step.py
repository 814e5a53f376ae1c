"""One step of one full micro-batch, on rank 0 of a job. It leaves the process with a hollow GPU."""

import gc
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from ruamel.yaml import YAML
from safetensors.torch import save_file

import megatron_rl.model  # noqa: F401  (the pretend GPU patches Megatron, whose first import must be the quiet one)
from benchmarks.counts.hollow_gpu import HollowGpu
from megatron_rl import InputError, MegatronWorker, Sample, WorkerConfig
from megatron_rl.bridges import Family
from megatron_rl.bridges.pretrained import Pretrained
from megatron_rl.bridges.registry import read_family
from megatron_rl.losses import GRPOLoss
from megatron_rl.plan.activations import training_bytes
from megatron_rl.trainer.config_file import apply_overrides
from tests.support.large_models import ARCHITECTURES

_LAUNCHERS = Path(__file__).parents[2] / "examples" / "launchers"
_QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 36, "hidden_size": 4096}
_QWEN3_8B |= {"intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_ARCHITECTURES = ARCHITECTURES | {"Qwen/Qwen3-8B": _QWEN3_8B | {"tie_word_embeddings": False}}
JOBS: dict[str, Any] = {
    "qwen3-8b": "{model: {path: Qwen/Qwen3-8B}, parallel: {tp: 2, dp: 4}, packing: {max_tokens: 16384}}",
    **{path.stem: path for path in sorted(_LAUNCHERS.glob("*.yaml"))},
}
_PROMPT, _RESPONSES = 1024, 4


class Counts(NamedTuple):
    """Sizes are bytes. All but `resting` and `after_offload` are of the forward and backward pass.

    Attributes:
        activations: How far the peak is above `resting`.
        planned: What `megatron-rl plan` allows for that.
        kernels, moved: By kind and line of source.
    """

    resting: int
    activations: int
    planned: int
    after_offload: int
    operators: int
    waits_in_layers: int
    waits: Counter[tuple[str, str]]
    kernels: Counter[tuple[str, str]]
    moved: Counter[tuple[str, str]]


def by_kind(counts: Counter[tuple[str, str]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (kind, _), count in counts.items():
        totals[kind] += count
    return totals


def count_step(job: str, overrides: Sequence[str] = ()) -> Counts:
    tree = {key: value for key, value in YAML(typ="safe").load(JOBS[job]).items() if key in WorkerConfig.model_fields}
    apply_overrides(tree, overrides)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Pretrained, "load"):
        transformers.AutoConfig.for_model(**_ARCHITECTURES[tree["model"]["path"]]).save_pretrained(folder)
        save_file({"nothing": torch.zeros(1)}, f"{folder}/model.safetensors")
        config = WorkerConfig(**tree | {"model": tree["model"] | {"path": folder}, "device": "cuda"})
        if config.parallel.pp > 1 or config.optimizer.offload:
            raise InputError(
                "A pipeline's stages send each other their shapes, and an offloaded optimizer takes real memory. "
                "Add parallel.pp=1 and optimizer.offload=false."
            )
        family = read_family(folder)
        samples, planned = _batch(config, family), training_bytes(config, family, family.layer_specs, 0)
        gpu = HollowGpu().install()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=config.parallel.world_size)
        worker = MegatronWorker(config)
        worker._training.models.policy._optimizer.shards()  # makes the moments, which a first step would
    gc.collect()
    resting = gpu.memory.allocated
    gpu.start_counting()
    worker.forward_backward(samples, GRPOLoss())
    activations = gpu.memory.peak - resting
    work = gpu.operators, gpu.waits_in_layers, gpu.waits.copy(), gpu.kernels.copy(), gpu.moved.copy()
    worker.optimizer_step()
    with mock.patch("megatron_rl.backend.offload._as_bytes", return_value=torch.empty(0)):  # there are none to copy
        worker.offload_to_cpu()
    gc.collect()
    return Counts(resting, activations, planned, gpu.memory.allocated, *work)


def _batch(config: WorkerConfig, family: Family) -> list[Sample]:
    """For each DP rank, a prompt and its responses, which fill one micro-batch. A MoE replays random routes."""
    torch.manual_seed(0)
    length, routes = (config.packing.max_tokens * config.parallel.cp - _PROMPT) // _RESPONSES, None
    if family.experts:
        scores = torch.rand(_PROMPT + length - 1, len(family.sparse_layers), family.experts)
        routes = scores.topk(family.top_k).indices.to(torch.uint8)
    samples = []
    for group in range(config.parallel.dp):
        common = {"prompt": torch.randint(9999, (_PROMPT,)), "advantages": 1.0, "group": group}
        samples += [
            Sample(response=response, routed_experts=routes, **common)
            for response in torch.randint(9999, (_RESPONSES, length))
        ]
    return samples
