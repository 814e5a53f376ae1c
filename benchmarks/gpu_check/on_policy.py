"""True On-Policy mode from end to end: a worker against the embedded engine, and the time that the mode costs."""

import gc
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.agreement import largest_error
from benchmarks.gpu_check import speed, training
from benchmarks.systems.base import Setup
from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import EmbeddedEngine
from tests.support.models import save_model
from tests.support.on_policy import TEMPERATURE, draw, unequal

DENSE_THEN_MOE = {"num_hidden_layers": 2, "mlp_only_layers": [0]}


class Measurement(NamedTuple):
    unequal: int
    compared: int
    sampling_seconds: float
    update_seconds: float


def rollout(path: str, device: str, dtype: str) -> list[Sample]:
    """A few short responses. The second prompt is longer, so the engine pads the first."""
    engine = EmbeddedEngine(path, dtype=dtype, device=device, true_on_policy=True)
    return draw(engine, groups=2, each=3, tokens=3, return_routes=True)


def count_unequal(path: str, samples: list[Sample], device: str, dtype: str, **sections: Any) -> int:
    """The worker chooses its own routes."""
    model, samples = {"path": path, "dtype": dtype}, [sample.replace(routed_experts=None) for sample in samples]
    config = WorkerConfig(model=model, device=device, temperature=TEMPERATURE, true_on_policy=True, **sections)
    with MegatronWorker(config) as worker:
        return unequal(worker.compute_logps(samples), samples)[0]


def true_on_policy(device: str, dtype: str) -> float:
    """No log-prob may differ. Return the largest relative error of the gradient, against transformers."""
    with tempfile.TemporaryDirectory() as folder:
        path = save_model(folder, "moe-mixed", **DENSE_THEN_MOE)
        samples = rollout(path, device, dtype)
        if count := count_unequal(path, samples, device, dtype):
            raise RuntimeError(f"{count} of the worker's log-probs differ from the embedded engine's.")
        found = training.worker_gradient(path, samples, device, dtype, true_on_policy=True, packing={})
        return largest_error(found, training.reference_gradient(path, samples))[0]


def _second_call(call: Callable[[], Any], device: str) -> tuple[Any, float]:
    """The first call compiles the kernels."""
    for _ in range(2):
        started, result = time.perf_counter(), call()
        torch.get_device_module(device).synchronize()
    return result, time.perf_counter() - started


def measure(setup: Setup, tiny: bool, mode: bool) -> Measurement:
    """Sample and score 1,024 tokens, and update on the grouped workload, with the mode on or off."""
    gc.collect()
    vocab_size = transformers.AutoConfig.from_pretrained(setup.model).vocab_size
    engine = EmbeddedEngine(setup.model, dtype=setup.dtype, device=setup.device, true_on_policy=mode)
    sizes = {"groups": 2, "each": 2, "tokens": 2} if tiny else {}
    samples, sampling_seconds = _second_call(lambda: draw(engine, vocab=vocab_size, **sizes), setup.device)
    batch = [Sample(**sample) for sample in speed.samples_of(speed.WORKLOADS[0], vocab_size, tiny)]
    config = WorkerConfig(
        model={"path": setup.model, "dtype": setup.dtype},
        packing={"max_tokens": setup.max_tokens},
        device=setup.device,
        temperature=TEMPERATURE,
        true_on_policy=mode,
    )
    with MegatronWorker(config) as worker:
        counts = unequal(worker.compute_logps(samples), samples)
        _, update_seconds = _second_call(lambda: worker.train_step(batch, GRPOLoss()), setup.device)
    return Measurement(*counts, sampling_seconds, update_seconds)
