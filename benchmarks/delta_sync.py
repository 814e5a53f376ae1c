"""How much a delta sends after bf16 AdamW steps at a rate of 1e-6, from two ranks to a real SGLang server at TP 1 or 2.

Nothing is reported unless the server's own checksums after each delta equal those after a full update.
"""

import os
import random
import statistics
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.losses import GRPOLoss
from megatron_rl.ranks import on_first_rank
from megatron_rl.rollout import SGLangEngine
from megatron_rl.rollout.sglang.checks import checksums
from megatron_rl.rollout.sglang.process import ServerProcess
from megatron_rl.rollout.sglang.server import Server

LIMIT = 0.15
# The master weights start on bf16 values, as far as can be from a change of rounding. So later steps are shown too.
STEPS = 8


def samples(step: int, vocabulary: int = 4096) -> list[Sample]:
    """Two groups of four. They have enough tokens to give every expert a gradient."""
    rng = random.Random(step)
    prompts = [rng.choices(range(vocabulary), k=16) for _ in range(2)]
    return [
        Sample(prompt=prompt, response=rng.choices(range(vocabulary), k=48), advantages=advantage)
        for prompt in prompts
        for advantage in (-1.0, -0.5, 0.5, 1.0)
    ]


def run_rank(rank: int, config: dict[str, Any], url: str, folder: Path) -> None:
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    server = Server(url=url, timeout=600, admin_api_key=os.environ["SGLANG_ADMIN_API_KEY"])
    rows: list[tuple[dict[str, float], dict[str, float]]] = []
    with (
        MegatronWorker(WorkerConfig(**config, device="cpu")) as worker,
        SGLangEngine(url, delta=True, verify="none") as by_delta,
        SGLangEngine(url, verify="none") as in_full,
    ):
        for step in range(STEPS):
            worker.update_weights(by_delta)  # a full one, which the next delta is taken against
            before = on_first_rank(lambda: checksums(server))
            worker.train_step(samples(step), GRPOLoss())
            delta, after = worker.update_weights(by_delta), on_first_rank(lambda: checksums(server))
            rows.append((delta, worker.update_weights(in_full)))
            if delta["sync/full_updates"] or after == before or after != on_first_rank(lambda: checksums(server)):
                raise SystemExit(f"After step {step + 1}, the delta did not leave what a full update leaves.")
    dist.destroy_process_group()
    if rank == 0:
        report(rows)


def report(rows: list[tuple[dict[str, float], dict[str, float]]]) -> None:
    shares = [delta["sync/bytes"] / full["sync/bytes"] for delta, full in rows]
    slowdown = statistics.median(delta["sync/seconds"] / full["sync/seconds"] for delta, full in rows)
    print(f"delta / full bytes of {rows[0][1]['sync/bytes'] / 2**20:.0f} MiB, after one step: {shares[0]:.2%}")
    print("after each later step: " + ", ".join(f"{share:.2%}" for share in shares[1:]))
    print(f"the server's checksums equal those of a full update after all {len(rows)} deltas")
    print(f"delta / full seconds, over loopback: {slowdown:.2f}", flush=True)
    if shares[0] > LIMIT:
        raise SystemExit(f"A delta must be at most {LIMIT:.0%} of the full bytes.")


def measure(python: str, title: str, model: str, sections: dict[str, Any], tp: int) -> None:
    print(f"\n{title}, deltas to a server at tp={tp}", flush=True)
    flags = {"model_path": model, "device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 1024}
    keys = {"SGLANG_ADMIN_API_KEY": os.environ["SGLANG_ADMIN_API_KEY"]}
    config = {"model": {"path": model, "dtype": "bfloat16"}, "optimizer": {"name": "adamw", "lr": 1e-6}, **sections}
    with (
        closing(ServerProcess(python, flags | {"dtype": "bfloat16", "tp_size": tp}, keys)) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        torch.multiprocessing.spawn(run_rank, (config, server.wait(600), Path(folder)), nprocs=2)
