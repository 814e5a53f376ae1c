"""Time how long a save pauses training, with `wait=False` and with `wait=True`, and the steps beside its write.

Each round makes one save of each kind, in alternating order, of a random Llama in bf16 with AdamW. Both end with their
files synced to the disk. The pause is the time that `save_checkpoint` takes on the slowest rank. A worker's
first background save copies into new memory, which later ones reuse, so it is timed before the rounds and shown apart.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch
import torch.distributed as dist

from megatron_rl import MegatronWorker, WorkerConfig
from megatron_rl.losses import GRPOLoss
from megatron_rl.ranks import gather
from tests.support.models import make_samples, save_model
from tests.support.ranks import on_ranks

TARGET = 0.25
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 8}


def seconds_of(work: Callable[[], object]) -> float:
    dist.barrier()
    started = time.perf_counter()
    work()
    return max(gather(time.perf_counter() - started))


def probe_disk(file: Path, size: int) -> None:
    """Write and sync as many bytes with no checksum or format, to show what the disk alone takes."""
    block = os.urandom(1 << 24)
    with file.open("wb") as stream:
        for start in range(0, size, len(block)):
            stream.write(block[: size - start])
        stream.flush()
        os.fsync(stream.fileno())
    file.unlink()


def measure(config: WorkerConfig, folder: Path, rounds: int) -> tuple[int, dict[str, list[float]]]:
    torch.set_num_threads(1)
    times, path, size = defaultdict(list), folder / "saved", 0
    with MegatronWorker(config) as worker:
        step = partial(worker.train_step, make_samples()[:4], GRPOLoss())
        step()
        first = seconds_of(partial(worker.save_checkpoint, folder / "first", wait=False))
        times["the first wait=False"].append(first)
        worker.wait_for_checkpoint()
        for number in range(rounds):
            for wait in (True, False) if number % 2 else (False, True):
                times["step alone"].append(seconds_of(step))
                started = time.perf_counter()
                times[f"wait={wait}"].append(seconds_of(partial(worker.save_checkpoint, path, wait=wait)))
                beside = []
                while worker.is_saving():
                    beside.append(seconds_of(step))
                worker.wait_for_checkpoint()
                if not wait:
                    times["step beside the write"] += beside[:-1] or beside  # the last outlasts the write
                    lost = time.perf_counter() - started - len(beside) * fmean(times["step alone"][-2:])
                    times["lost in all"].append(lost)
                size = sum(file.stat().st_size for file in path.iterdir())
                dist.barrier()
                if dist.get_rank() == 0:
                    shutil.rmtree(path)
            share = size // dist.get_world_size()
            times["disk alone"].append(seconds_of(partial(probe_disk, folder / f"probe-{dist.get_rank()}", share)))
    return size, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each adds 0.2 GiB to the checkpoint")
    parser.add_argument("--dp", type=int, default=1, help="a rank needs one core for its steps and one for its writer")
    parser.add_argument("--backend", default="megatron")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model = save_model(Path(name, "model"), "llama", num_hidden_layers=options.layers, head_dim=64, **SIZES)
        config = WorkerConfig(
            model={"path": model, "dtype": "bfloat16"},
            optimizer={"lr": 1e-6},
            parallel={"dp": options.dp},
            backend=options.backend,
            device="cpu",
        )
        size, times = on_ranks(options.dp, partial(measure, config, Path(name), options.rounds), deadline=3600)[0]
    print(f"\nA checkpoint of {size / 2**30:.2f} GiB, dp={options.dp}, {options.backend}. Seconds: median (range)")
    for what, found in times.items():
        print(f"{what:>22}: {median(found):6.2f} ({min(found):.2f} to {max(found):.2f})")
    middle = {what: median(found) for what, found in times.items()}
    print(f"A step takes {middle['step beside the write'] / middle['step alone']:.2f}x as long beside the write.")
    first, later = (middle[what] / middle["wait=True"] for what in ("the first wait=False", "wait=False"))
    print(f"The pause is {later:.1%} of a blocking save; the target is {TARGET:.0%}. The first pause is {first:.1%}.")


if __name__ == "__main__":
    main()
