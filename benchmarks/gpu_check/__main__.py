"""Check kernels and gradients on one GPU, and time the `gpu-*` workloads beside transformers and stock Megatron.

It needs no network, Ray, SGLang or Transformer Engine. It goes on after a failure, and prints and saves each row as
it finishes. MFU counts only the necessary arithmetic, so a prompt counts once, whoever computes it again.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu_check import exact_kernels, families, fusions, kernels, learning, on_policy, speed, training
from benchmarks.gpu_check.runner import Runner, StepFailed
from benchmarks.systems.base import Setup
from megatron_rl.ranks import loopback_interface

# The largest relative error of any one tensor. bf16 has 8 bits, and its rounding adds up over a model's layers.
KERNEL = {"float32": 1e-4, "bfloat16": 2e-2}
MODEL = {"float32": 1e-4, "bfloat16": 1e-1}
FP32 = {"float32": MODEL["float32"]}
CHECKS = {
    kernels.attention: KERNEL,
    kernels.windows_and_sinks: KERNEL,
    kernels.head: KERNEL,
    kernels.experts: KERNEL,
    kernels.elementwise: KERNEL,
    training.dense: MODEL,
    training.moe: FP32,
    training.replay: MODEL,
    training.latent_attention: MODEL,
    training.fsdp: MODEL,
    training.lora: MODEL,
    training.offload: MODEL,
    training.optimizer_offload: MODEL,
    training.overlap: MODEL,
    training.checkpoint: MODEL,
    learning.rl: MODEL,
    on_policy.true_on_policy: MODEL,
    training.transformer_engine: {"bfloat16": MODEL["bfloat16"]},  # it would round fp32 to TF32
}
SYSTEMS = ("transformers", "ours", "megatron")
_NORMS_AGREE = {"float32": 1e-3, "bfloat16": 5e-2}
_VERDICTS = {True: "ok", False: "FAILED", None: "skipped"}
_LONGEST_SAMPLE = 8704  # stock Megatron keeps logits for a whole micro-batch, so it gets no more than it needs


class Row(NamedTuple):
    name: str
    passed: bool | None  # None if it cannot run here
    figures: str

    def __str__(self) -> str:
        return f"{self.name:36}{_VERDICTS[self.passed]:8}{self.figures}"


def check_rows(runner: Runner, options: argparse.Namespace) -> Iterator[Row]:
    has_engine = options.device == "cuda" and find_spec("transformer_engine") is not None
    for check, tolerances in CHECKS.items():
        for dtype, tolerance in tolerances.items() if check.__name__ in options.only else ():
            if check is training.transformer_engine and not has_engine:
                yield Row(f"{check.__name__} {dtype}", None, "it needs CUDA and the package transformer-engine")
                continue
            try:
                error = runner.run(check, options.device, dtype)
                yield Row(f"{check.__name__} {dtype}", error <= tolerance, f"error {error:.1e}, limit {tolerance:.0e}")
            except StepFailed as failure:
                yield Row(f"{check.__name__} {dtype}", False, str(failure))


def sparse_rows(runner: Runner, options: argparse.Namespace) -> Iterator[Row]:
    for dtype, limit in KERNEL.items() if "sparse_attention" in options.only else ():
        try:
            error = runner.run(families.sparse_attention, options.device, dtype, options.tiny)
            yield Row(f"sparse_attention {dtype}", error <= limit, f"off by {error:.1e}, limit {limit:.0e}")
        except StepFailed as failure:
            yield Row(f"sparse_attention {dtype}", False, str(failure))


def family_rows(runner: Runner, options: argparse.Namespace) -> Iterator[Row]:
    for name in families.main_cases() if "families" in options.only else ():
        dtype = families.precision(name)
        try:
            error, theirs = runner.run(families.check_case, name, options.device)
        except StepFailed as failure:
            yield Row(f"family {name} {dtype}", False, str(failure))
            continue
        limit = max(MODEL[dtype], 1.5 * theirs)
        yield Row(f"family {name} {dtype}", error <= limit, f"off by {error:.1e}, limit {limit:.1e}")


def exact_kernel_rows(runner: Runner, options: argparse.Namespace) -> Iterator[Row]:
    for dtype, tolerance in KERNEL.items() if "exact_kernels" in options.only else ():
        try:
            findings = runner.run(exact_kernels.check_device, options.device, dtype, options.tiny)
        except StepFailed as failure:
            yield Row(f"exact_kernels {dtype}", False, str(failure))
            continue
        for name, (unequal, compared, error) in findings.items():
            figures = f"{unequal:,} of {compared:,} change with the call; {error:.1e} from fp64, limit {tolerance:.0e}"
            yield Row(f"exact {name} {dtype}", not unequal and error <= tolerance, figures)


def fusion_rows(runner: Runner, options: argparse.Namespace, dtype: str) -> Iterator[Row]:
    try:
        timings = (
            runner.run(fusions.time_passes, options.device, dtype, options.tiny) if "fusions" in options.only else {}
        )
    except StepFailed as failure:
        yield Row("fusions", False, str(failure))
        return
    for name, (ours, twin) in timings.items():
        yield Row(f"fusions {name}", True, f"{1e6 * ours:9,.0f} us {twin / ours:5.2f}x its twin")


def speed_rows(runner: Runner, options: argparse.Namespace, dtype: str) -> Iterator[Row]:
    for model in speed.MODELS if "speed" in options.only else ():
        with tempfile.TemporaryDirectory() as folder:
            try:
                hardware, rate, source = runner.run(speed.describe, options.device, dtype)
                runner.run(speed.save_model, model, folder, options.device, dtype, options.tiny)
            except StepFailed as failure:
                yield Row(f"{model} model", False, str(failure))
                continue
            yield Row(f"{model} model", True, f"{dtype} on {hardware}; MFU is of {source}, {rate / 1e12:.3g} TFLOP/s")
            first: dict[str, tuple[str, speed.Timing]] = {}
            for system in SYSTEMS:
                max_tokens = options.max_tokens if system == "ours" else _LONGEST_SAMPLE
                setup = Setup(folder, options.device, dtype, max_tokens)
                try:
                    timings = runner.run(speed.time_system, system, setup, options.tiny, options.repeats)
                except StepFailed as failure:
                    yield Row(f"{model} {system}", False, str(failure))
                    continue
                for workload, own in timings.items():
                    other, base = first.setdefault(workload, (system, own))
                    agrees = math.isclose(own.grad_norm, base.grad_norm, rel_tol=_NORMS_AGREE[dtype])
                    figures = (
                        f"{own.tokens / own.seconds:9,.0f} tokens/s {own.flops / own.seconds / rate:6.1%} MFU "
                        f"{own.peak_bytes / 2**30:5.1f} GiB {base.seconds / own.seconds:5.2f}x {other}"
                    )
                    refusal = f"its gradient's norm is {own.grad_norm:.4g}, and that of {other} {base.grad_norm:.4g}"
                    yield Row(f"{model} {workload} {system}", agrees, figures if agrees else refusal)


def exact_model_rows(runner: Runner, options: argparse.Namespace, dtype: str) -> Iterator[Row]:
    for model in speed.MODELS if "exact_models" in options.only else ():
        with tempfile.TemporaryDirectory() as folder:
            setup = Setup(folder, options.device, dtype, options.max_tokens)
            try:
                runner.run(speed.save_model, model, folder, options.device, dtype, options.tiny)
                on, off = (runner.run(on_policy.measure, setup, options.tiny, mode) for mode in (True, False))
            except StepFailed as failure:
                yield Row(f"exact {model} model", False, str(failure))
                continue
        figures = (
            f"{on.unequal:,} of {on.compared:,} log-probs differ, and {off.unequal:,} with the mode off; the update "
            f"takes {on.update_seconds / off.update_seconds:.2f}x the time, and sampling "
            f"{on.sampling_seconds / off.sampling_seconds:.2f}x"
        )
        yield Row(f"exact {model} model", not on.unequal, figures)


def main(arguments: Sequence[str] | None = None) -> None:
    names = [check.__name__ for check in CHECKS] + ["exact_kernels", "fusions", "speed", "exact_models"]
    names += ["sparse_attention", "families"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shrink the timed models and samples, to test this script")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the checks to run")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.txt"), help="where the table is saved")
    parser.add_argument("--max-tokens", type=int, default=12288, help="our packing.max_tokens, sized for 80 GB")
    parser.add_argument("--repeats", type=int, default=2, help="timed updates; their median counts")
    parser.add_argument("--seconds", type=float, default=570, help="the steps that remain after this long fail")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("No GPU is visible. To try the script without one, use --device cpu --tiny.")
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    os.environ.update(NCCL_SOCKET_IFNAME=loopback_interface(), GLOO_SOCKET_IFNAME=loopback_interface())
    rows, started = [], time.monotonic()
    dtype = "bfloat16" if options.device == "cuda" else "float32"  # of what is timed
    with closing(Runner(options.seconds, step_seconds=150)) as runner, options.output.open("w") as table:
        timed = (part(runner, options, dtype) for part in (fusion_rows, speed_rows, exact_model_rows))
        last = chain(sparse_rows(runner, options), family_rows(runner, options))  # their kernels compile slowly
        for row in chain(check_rows(runner, options), exact_kernel_rows(runner, options), *timed, last):
            rows.append(row)
            print(row, file=table, flush=True)
            print(f"{time.monotonic() - started:4.0f} s  {row}", flush=True)
    print(f"The table is in {options.output}.")
    if failed := sum(row.passed is False for row in rows):
        raise SystemExit(f"{failed} of {len(rows)} failed.")


if __name__ == "__main__":
    main()
