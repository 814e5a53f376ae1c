"""Take the same step on real workers in several layouts, in two processes on loopback, and return the gradients."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError, WorkerError
from megatron_rl.group import WorkerGroup
from megatron_rl.losses import LossBase, WeightedSum
from megatron_rl.losses.base import parameters_of
from megatron_rl.ranks import loopback_interface
from megatron_rl.sample import Sample
from megatron_rl.worker import MegatronWorker

# At this rate an SGD step dwarfs the weights, so subtracting them costs the gradient no precision.
_PROBE_LR = 2.0**20
PROBE_OPTIMIZER = {"name": "sgd", "lr": _PROBE_LR, "clip_grad": 0}
_DEADLINE_SECONDS = 300


class Job(NamedTuple):
    config: WorkerConfig
    samples: Sequence[Sample]
    loss: LossBase
    teacher: Path | None


def run_jobs(jobs: Sequence[Job], folder: Path) -> list[dict[str, Tensor] | str]:
    """Return each job's gradient, or why there is none. A job has one rank or two."""
    try:
        (folder / "jobs").write_bytes(cloudpickle.dumps(jobs))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"The loss cannot be pickled, so it cannot reach a worker: {error}") from error
    crashed = _run_two(folder)
    lost = f"A rank crashed:\n{(folder / 'log').read_text()[-2000:]}" if crashed else "The ranks hung."
    files = [folder / f"result-{number}" for number in range(len(jobs))]
    return [torch.load(file) if file.exists() else lost for file in files]


def _run_two(folder: Path) -> bool:
    """Run both ranks, with their output in `folder/log`. Return whether one of them crashed."""
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    environment |= {"GLOO_SOCKET_IFNAME": loopback_interface(), "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with (folder / "log").open("w") as log, ExitStack() as cleanup:
        ranks = []
        for rank in "01":
            command = [sys.executable, "-c", f"from {__name__} import _main; _main()", str(folder), rank]
            process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)
            ranks.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.05)
    return any(codes)


def _main() -> None:
    def end_with_caller() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_caller, daemon=True).start()
    _run_rank(Path(sys.argv[1]), int(sys.argv[2]))


def _run_rank(folder: Path, rank: int) -> None:
    numbers = range(len(pickle.loads((folder / "jobs").read_bytes())))
    for size in (1, 2):
        if size == 2:
            dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
        for number in numbers:
            job = pickle.loads((folder / "jobs").read_bytes())[number]  # afresh, as a worker gets its loss
            if job.config.parallel.world_size == size and (size == 2 or number % 2 == rank):
                result = _run(job)
                if size == 1 or rank == 0:
                    torch.save(result, folder / f"result-{number}")
    dist.barrier()
    dist.destroy_process_group()


def _run(job: Job) -> dict[str, Tensor] | str:
    with MegatronWorker(job.config) as worker:
        if job.teacher is not None:
            worker.init_teacher_model(job.teacher)
        for term in [term for _, term in job.loss.terms] if isinstance(job.loss, WeightedSum) else [job.loss]:
            with suppress(AttributeError):  # a property stays, and its small rate costs precision
                object.__setattr__(term, "parameter_lr", _PROBE_LR)
        try:
            metrics, gradient = probe_step(worker, job.samples, job.loss)
        except (InputError, WorkerError) as error:
            return str(error)
        after = worker.get_loss_parameters()
        for name, (before, lr) in parameters_of(job.loss).items():
            gradient[name] = (before.detach() - after[name]) / (lr or _PROBE_LR)
        return "The gradient is not finite." if metrics["skipped_step"] else gradient


def probe_step(
    worker: MegatronWorker | WorkerGroup, samples: Sequence[Sample], loss: LossBase
) -> tuple[dict[str, float], dict[str, Tensor]]:
    """Return a step's metrics and gradient. The worker's optimizer must be `PROBE_OPTIMIZER`."""

    def weights() -> dict[str, Tensor]:
        return {name: tensor.float().cpu() for bucket in worker.export_weights() for name, tensor in bucket.items()}

    before, metrics = weights(), worker.train_step(samples, loss)
    return metrics, {name: (before[name] - after) / _PROBE_LR for name, after in weights().items()}
