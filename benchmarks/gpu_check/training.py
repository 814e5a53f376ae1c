"""A worker on the device against transformers on the CPU in fp32. Each function returns the largest relative error."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.agreement import largest_error
from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.losses import GRPOLoss, SFTLoss
from tests.support import reference
from tests.support.models import make_samples, save_model
from tests.support.routes import routed_distribution, with_random_routes
from tests.support.workers import PROBE_LR, weights

_PROBE = {"name": "sgd", "lr": PROBE_LR, "clip_grad": 0}
_SAMPLES = make_samples()


def _worker(path: str, device: str, dtype: str, optimizer: dict[str, Any], **sections: Any) -> MegatronWorker:
    model = {"path": path, "dtype": dtype, **sections.pop("model", {})}
    packing = sections.pop("packing", {"max_tokens": 48})
    return MegatronWorker(WorkerConfig(model=model, optimizer=optimizer, packing=packing, device=device, **sections))


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.float().cpu() for name, tensor in tensors.items()}


def _gradient(worker: MegatronWorker, samples: list[Sample], read: Callable = weights) -> dict[str, Tensor]:
    """The step takes two calls, which must add up. Its loss clips nothing, as rounding could cross the limit."""
    with worker:
        before = _on_host(read(worker))
        worker.forward_backward(samples[:4], SFTLoss())
        worker.train_step(samples[4:], SFTLoss())
        return {name: (before[name] - after) / PROBE_LR for name, after in _on_host(read(worker)).items()}


def _objective(samples: list[Sample], model: Any) -> Tensor:
    losses = [-reference.chosen(routed_distribution(model, sample), sample) for sample in samples]
    return reference.reduce(losses, samples, "token_mean")


def worker_gradient(path: str, samples: list[Sample], device: str, dtype: str, **sections: Any) -> dict[str, Tensor]:
    optimizer = _PROBE | sections.pop("optimizer", {})
    return _gradient(_worker(path, device, dtype, optimizer, **sections), samples)


def reference_gradient(path: str, samples: list[Sample]) -> dict[str, Tensor]:
    return reference.gradient_of(path, functools.partial(_objective, samples))[1]


def _parity(name: str, samples: list[Sample], device: str, dtype: str, **sections: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = save_model(folder, name)
        found = worker_gradient(path, samples, device, dtype, **sections)
        return largest_error(found, reference_gradient(path, samples))[0]


def dense(device: str, dtype: str) -> float:
    return _parity("qwen3-tied", _SAMPLES, device, dtype)


def moe(device: str, dtype: str) -> float:
    """Only fp32 can be held to the routes that transformers takes."""
    return _parity("moe-mixed", _SAMPLES, device, dtype)


def replay(device: str, dtype: str) -> float:
    return _parity("moe", with_random_routes(_SAMPLES), device, dtype, model={"recompute": "full"})


def latent_attention(device: str, dtype: str) -> float:
    return _parity("deepseek-lite", with_random_routes(_SAMPLES), device, dtype)


def transformer_engine(device: str, dtype: str) -> float:
    """Its layers and fusions, in a dense model, a MoE and one with latent attention."""
    cases = {"qwen3-tied": _SAMPLES, **dict.fromkeys(("moe", "deepseek-lite"), with_random_routes(_SAMPLES))}
    return max(_parity(*case, device, dtype, model={"layers": "transformer_engine"}) for case in cases.items())


def lora(device: str, dtype: str) -> float:
    from tests.support.adapters import factors, random_adapter, saved_by_peft  # no other check needs peft

    samples = with_random_routes(_SAMPLES)
    targets = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.gate_up_proj"]}
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as adapter:
        model, _ = random_adapter(save_model(base, "moe"), adapter, targets)
        found = _gradient(_worker(base, device, dtype, _PROBE, lora=adapter), samples, factors)
        _objective(samples, model.get_base_model()).backward()
        for parameter in model.parameters():
            parameter.data = parameter.grad if parameter.requires_grad else parameter.data
        return largest_error(found, saved_by_peft(model))[0]


def _interrupted(device: str, dtype: str, between: Callable[..., MegatronWorker], **options: Any) -> float:
    """Compare how far three steps move the weights, with and without `between` after each, and `options`.

    A GPU adds in no fixed order. Momentum keeps such differences small, where Adam could flip a step's sign.
    """
    samples, moves = with_random_routes([sample.replace(old_logprobs=None) for sample in _SAMPLES]), []
    with tempfile.TemporaryDirectory() as folder:
        path = save_model(f"{folder}/model", "moe")
        for action, extra in ((between, options), (_go_on, {})):
            build = functools.partial(_worker, path, device, dtype, {"name": "sgd", "lr": 0.1, "momentum": 0.9} | extra)
            start = _on_host(weights(worker := build()))
            for step in range(3):
                worker.train_step(samples, GRPOLoss())
                worker = action(worker, build, f"{folder}/step-{step}")
            with worker:
                moves.append({name: after - start[name] for name, after in _on_host(weights(worker)).items()})
    return largest_error(*moves)[0]


def _go_on(worker: MegatronWorker, *unused: Any) -> MegatronWorker:
    return worker


def offload(device: str, dtype: str) -> float:
    def there_and_back(worker: MegatronWorker, *unused: Any) -> MegatronWorker:
        size = sum(one.nbytes for chunk in worker.model_chunks for one in chunk.parameters())
        before = torch.cuda.memory_allocated()
        worker.offload_to_cpu()
        if device == "cuda" and (freed := before - torch.cuda.memory_allocated()) < 3 * size:
            raise RuntimeError(f"Offloading freed {freed} bytes, but the weights alone have {size}.")
        worker.reload_to_gpu()
        return worker

    return _interrupted(device, dtype, there_and_back)


def optimizer_offload(device: str, dtype: str) -> float:
    return _interrupted(device, dtype, _go_on, offload=True)


def overlap(device: str, dtype: str) -> float:
    return _interrupted(device, dtype, _go_on, overlap=True, bucket_size=5000)


def checkpoint(device: str, dtype: str) -> float:
    def restart(worker: MegatronWorker, build: Callable[[], MegatronWorker], path: str) -> MegatronWorker:
        with worker:
            worker.save_checkpoint(path)
        (worker := build()).load_checkpoint(path)
        return worker

    return _interrupted(device, dtype, restart)
