"""Update a real SGLang server with expert parallelism, with each rank sent its own experts, and with all of them.

The variants take turns. Nothing is reported unless each update leaves the checksums of the server's own load.
"""

import argparse
import os
import secrets
import statistics
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from unittest import mock

import torch.distributed as dist
import torch.multiprocessing
import transformers

from benchmarks.weight_sync import MOE
from megatron_rl import MegatronWorker, WorkerConfig
from megatron_rl.ranks import loopback_interface, on_first_rank
from megatron_rl.rollout import SGLangEngine
from megatron_rl.rollout.sglang.checks import checksums, scramble
from megatron_rl.rollout.sglang.process import ServerProcess
from megatron_rl.rollout.sglang.server import Server
from megatron_rl.weights.transports import TRANSPORTS

RANKS = 2


def time_transport(worker: MegatronWorker, server: Server, transport: str, repeats: int) -> str:
    loaded, found = on_first_rank(lambda: checksums(server)), defaultdict(list)
    with SGLangEngine(server.url, transport=transport, verify="none") as engine:
        for _ in range(repeats):
            for is_routed in (True, False):
                with mock.patch.object(TRANSPORTS[transport], "can_route", return_value=is_routed):
                    worker.update_weights(engine)  # it makes the plan, of which a rank keeps one
                    on_first_rank(lambda: scramble(server))
                    found[is_routed].append(worker.update_weights(engine))
                assert on_first_rank(lambda: checksums(server)) == loaded
    seconds = [statistics.median(one["sync/seconds"] for one in found[key]) for key in (True, False)]
    sizes = [found[key][0]["sync/rank_bytes"] / 2**20 for key in (True, False)]
    return f"{transport:16}" + "".join(f"{value:10.2f}" for value in (*sizes, *seconds, seconds[0] / seconds[1]))


def run_rank(rank: int, model: str, url: str, repeats: int) -> None:
    dist.init_process_group("gloo", init_method=Path(model, "store").as_uri(), rank=rank, world_size=RANKS)
    server = Server(url=url, timeout=600, admin_api_key=os.environ["SGLANG_ADMIN_API_KEY"])
    config = WorkerConfig(model={"path": model, "dtype": "float32"}, parallel={"dp": RANKS, "ep": RANKS}, device="cpu")
    with MegatronWorker(config) as worker:
        rows = [time_transport(worker, server, name, repeats) for name in ("shared_memory", "process_group", "http")]
    if rank == 0:
        print(f"{'':16}{'MiB for each rank':>20}{'median seconds':>20}")
        print(f"{'transport':16}{'own':>10}{'all':>10}{'own':>10}{'all':>10}{'ratio':>10}", *rows, sep="\n", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter that has SGLang")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    keys = {"SGLANG_ADMIN_API_KEY": secrets.token_hex()}
    os.environ.update(keys, GLOO_SOCKET_IFNAME=loopback_interface(), OMP_NUM_THREADS="1")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as model:
        transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**MOE, num_hidden_layers=4)).save_pretrained(model)
        flags = {"model_path": model, "device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 1024}
        with closing(ServerProcess(options.python, flags | {"tp_size": RANKS, "ep_size": RANKS}, keys)) as server:
            torch.multiprocessing.spawn(run_rank, (model, server.wait(600), options.repeats), nprocs=RANKS)


if __name__ == "__main__":
    main()
