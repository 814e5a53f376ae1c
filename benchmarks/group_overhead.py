"""Time the same `train_step` through a `WorkerGroup` of one rank and in this process, in fp32 on the CPU.

The machine's speed drifts by far more than the difference, so the two take turns, and each turn is compared with its
neighbour. The model has SmolLM2-135M's widths but few layers and a small vocabulary. That gives many short turns, in
which the fixed cost of a call also weighs more than in a real step.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch
import transformers

from benchmarks.workloads import SHAPES, make_workload
from megatron_rl import MegatronWorker, Sample, WorkerConfig, WorkerGroup, dispatch_collect
from megatron_rl.losses import GRPOLoss, LossBase

VOCAB, WARM_UP, MAX_OVERHEAD = 2048, 3, 0.03


class ClockedWorker(MegatronWorker):
    @dispatch_collect("samples", "first")
    def train_step(self, samples: Sequence[Sample], loss: LossBase) -> dict[str, float]:
        started, cpu = time.perf_counter(), time.process_time()
        metrics = super().train_step(samples, loss)
        return {**metrics, "inside": time.perf_counter() - started, "cpu": time.process_time() - cpu}

    @dispatch_collect("broadcast", "first")
    def process(self) -> tuple[int, int]:
        return psutil.Process().pid, torch.get_num_threads()


class Turn(NamedTuple):
    """Seconds: of the whole call, outside the worker's own method, and of CPU time inside it."""

    whole: float
    outside: float
    cpu: float
    grad_norm: float


def take_turn(worker: Any, samples: list[Sample]) -> Turn:
    started = time.perf_counter()
    metrics = worker.train_step(samples, GRPOLoss())
    whole = time.perf_counter() - started
    return Turn(whole, whole - metrics["inside"], metrics["cpu"], metrics["grad_norm"])


def save_model(folder: str, layers: int) -> None:
    widths = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=VOCAB, num_hidden_layers=layers, tie_word_embeddings=True, **widths)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def daemon_seconds(actor: int) -> float:
    """Return the CPU time of Ray's own processes so far."""
    others = [child for child in psutil.Process().children(recursive=True) if child.pid != actor]
    return sum(sum(child.cpu_times()[:2]) for child in others)


def alternate(workers: Sequence[Any], samples: list[Sample], seconds: float) -> tuple[list[Turn], list[Turn]]:
    """Each goes first in every other pair, so that a drift favours neither."""
    turns: tuple[list[Turn], list[Turn]] = [], []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for side in (0, 1, 1, 0):
            turns[side].append(take_turn(workers[side], samples))
    return turns


def report(own: list[Turn], remote: list[Turn], daemons: float) -> float:
    """Print the comparison, and return the share that the group adds."""
    print(f"{'':13}{'s/step':>8}{'outside the method':>20}{'cores busy':>12}")
    for name, turns in (("in-process", own), ("WorkerGroup", remote)):
        whole, outside, cpu, _ = map(statistics.mean, zip(*turns, strict=True))
        print(f"{name:13}{whole:8.3f}{outside * 1e3:17.1f} ms{cpu / (whole - outside):12.2f}")
    pairs = list(zip(own, remote, strict=True))
    logs = [math.log(theirs.whole / mine.whole) for mine, theirs in pairs]
    added, error = math.expm1(statistics.mean(logs)), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    outside = sum(theirs.outside - mine.outside for mine, theirs in pairs) / sum(mine.whole for mine in own)
    print(f"WorkerGroup adds {added:+.1%} +- {error:.1%} (two standard errors, {len(pairs)} pairs).")
    print(f"Of that, {outside:+.2%} is outside the worker's method.")
    print(f"Ray's own processes took {daemons:.1%} of a core, during the turns of both.")
    return added


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="cpu-grouped", choices=list(SHAPES))
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=720, help="how long the turns go on; the noise needs many")
    options = parser.parse_args()
    samples = [Sample(**row) for row in make_workload(options.workload, VOCAB)]
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, options.layers)
        config = WorkerConfig(model={"path": folder, "dtype": "float32"}, optimizer={"lr": 1e-6}, device="cpu")
        with WorkerGroup(config, ClockedWorker) as group, ClockedWorker(config) as worker:
            actor, threads = group.process()
            if threads < torch.get_num_threads():
                raise SystemExit(f"The actor has {threads} threads, but this process has {torch.get_num_threads()}.")
            torch.set_num_threads(threads)  # Ray counts a core's hardware threads, and torch does not
            for _ in range(WARM_UP):
                norms = [take_turn(side, samples).grad_norm for side in (worker, group)]
                if not math.isclose(*norms, rel_tol=1e-4):
                    raise SystemExit(f"The gradient norms differ: {norms[0]} and {norms[1]}.")
            started, spent = time.monotonic(), daemon_seconds(actor)
            turns = alternate((worker, group), samples, options.seconds)
            daemons = (daemon_seconds(actor) - spent) / (time.monotonic() - started)
    print(f"{options.workload}, {options.layers} layer(s), {threads} thread(s) on each side")
    if report(*turns, daemons) >= MAX_OVERHEAD:
        raise SystemExit(f"WorkerGroup adds {MAX_OVERHEAD:.0%} or more.")


if __name__ == "__main__":
    main()
