"""Time `update_weights` from two ranks to a real SGLang server, and measure its memory and the size of a delta.

The variants take turns. No time is reported unless the server ends with the trainer's log-probs.
"""

import argparse
import os
import secrets
import statistics
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
import transformers

from benchmarks import delta_sync
from benchmarks import sync_baselines as baselines
from benchmarks.isolated import peak_bytes, reset_peak
from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.ranks import gather, loopback_interface
from megatron_rl.rollout import SGLangEngine, SGLangTeacher
from megatron_rl.rollout.sglang.process import ServerProcess
from megatron_rl.rollout.sglang.server import Server
from megatron_rl.weights.connections import CPU_BUCKET_BYTES

MOE = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 128,
    "moe_intermediate_size": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
MEMORY_BUCKET = 8 << 20
OURS, RAW, LOAD = "update_weights, process_group", "raw broadcast", "the server's own load"
EXPORT, PER_TENSOR = "mbridge export alone", "mbridge export, sent per tensor"


def report_times(worker: MegatronWorker, url: str, folder: Path, repeats: int) -> None:
    server = Server(url=url, timeout=600, admin_api_key=os.environ["SGLANG_ADMIN_API_KEY"]).described()
    load, sizes = baselines.server_load(worker, server, CPU_BUCKET_BYTES)
    export = baselines.mbridge_export(worker)
    variants = {RAW: baselines.raw_broadcast(sizes), LOAD: load}
    variants[EXPORT] = lambda: baselines.timed(lambda: sum(1 for _ in export()))
    variants[PER_TENSOR] = baselines.per_tensor_sync(export, server)
    for transport in ("disk", "shared_memory", "process_group"):
        engine = SGLangEngine(url, transport=transport, folder=folder / "sync")
        variants[f"update_weights, {transport}"] = lambda e=engine: baselines.timed(lambda: worker.update_weights(e))
    seconds: dict[str, list[float]] = {name: [0.0] * (name == PER_TENSOR) for name in variants}
    for turn in range(repeats + 1):  # the first warms up, and verifies
        for name, variant in variants.items():
            if name != PER_TENSOR or turn == 1:  # it takes minutes
                seconds[name].append(variant())
    sample = [Sample(prompt=[5], response=list(range(100, 164)))]
    with SGLangTeacher(url) as served:
        ours, theirs = worker.compute_logps(sample), served.compute_teacher_logps(sample, temperature=1.0)
    torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-3)

    tensors = sum(map(len, worker.export_weights()))
    median = {name: statistics.median(values[1:]) for name, values in seconds.items()}
    if dist.get_rank() == 0:
        print(
            f"{tensors} tensors, {sum(sizes) / 2**20:.0f} MiB\n{'variant':36}{'seconds':>8}{'fastest':>9}{'slowest':>9}"
        )
        for name, (_, *values) in seconds.items():
            print(f"{name:36}{median[name]:8.2f}{min(values):9.2f}{max(values):9.2f}")
        print(f"per-tensor sync / ours: {median[PER_TENSOR] / median[OURS]:.1f}")
        print(f"ours / (2 x raw broadcast + load): {median[OURS] / (2 * median[RAW] + median[LOAD]):.2f}", flush=True)


def report_memory(worker: MegatronWorker, url: str) -> None:
    with SGLangEngine(url, bucket_bytes=MEMORY_BUCKET) as engine:
        worker.update_weights(engine)  # it makes the plan and the groups, which stay
        reset_peak()
        before = peak_bytes()
        size = worker.update_weights(engine)["sync/bytes"]
    extra = max(gather(peak_bytes() - before))
    if dist.get_rank() == 0:
        print(f"extra memory for {size / 2**20:.0f} MiB, in buckets of 8 MiB: {extra / MEMORY_BUCKET:.2f} buckets")


def run_rank(rank: int, config: dict[str, Any], url: str, folder: Path, repeats: int) -> None:
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    with MegatronWorker(WorkerConfig(**config, device="cpu")) as worker:
        report_times(worker, url, folder, repeats) if repeats else report_memory(worker, url)
    dist.destroy_process_group()


def measure(python: str, title: str, model: str, sections: dict[str, Any], *repeats: int) -> None:
    """A run with no repeats measures memory."""
    print(f"\n{title}", flush=True)
    flags = {"model_path": model, "device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 1024}
    keys = {"SGLANG_ADMIN_API_KEY": os.environ["SGLANG_ADMIN_API_KEY"]}
    with closing(ServerProcess(python, flags, keys)) as server:
        url, config = server.wait(600), {"model": {"path": model, "dtype": "float32"}, **sections}
        for count in repeats:
            # Otherwise malloc keeps freed buffers, and the next ones would not show in the resident size.
            os.environ.update({} if count else {"MALLOC_MMAP_THRESHOLD_": "65536"})
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(run_rank, (config, url, Path(folder), count), nprocs=2)
            os.environ.pop("MALLOC_MMAP_THRESHOLD_", None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter that has SGLang")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", choices=["full", "deltas"], help="the kind of update to measure")
    options = parser.parse_args()
    os.environ.update(SGLANG_ADMIN_API_KEY=secrets.token_hex(), GLOO_SOCKET_IFNAME=loopback_interface())
    os.environ.update(OMP_NUM_THREADS="1")
    transformers.logging.disable_progress_bar()

    sections: dict[str, Any] = {"parallel": {"pp": 2}}
    title = f"{options.model}, pp=2"
    if options.only != "deltas":
        measure(options.python, title, options.model, sections, options.repeats)
    if options.only != "full":
        delta_sync.measure(options.python, title, options.model, sections, tp=1)  # 2 does not divide SmolLM2's heads
    sections = {"parallel": {"dp": 2, "ep": 2}, "moe": {"experts": "sequential"}}  # mbridge reads no other experts
    for layers, repeats in ((1, [0]), (14, [0, options.repeats])):
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            shape = transformers.Qwen3MoeConfig(**MOE, num_hidden_layers=layers)
            transformers.Qwen3MoeForCausalLM(shape).save_pretrained(folder)
            title = f"Qwen3-MoE, {layers} layers of 128 experts, ep=2"
            if options.only != "deltas":
                measure(options.python, title, folder, sections, *repeats)
            if options.only != "full" and layers > 1:
                delta_sync.measure(options.python, title, folder, {"parallel": sections["parallel"]}, tp=2)


if __name__ == "__main__":
    main()
