"""Time a policy update on the FSDP backend, or in True On-Policy mode, beside one with the default options.

The two take turns, so that a drift in the machine's speed meets both. No time is reported unless their gradient norms
agree, and the run fails if the variant takes more than its allowed multiple of the time.
"""

import argparse
import math
import statistics
import tempfile
import time
from contextlib import ExitStack

import torch
import transformers

from benchmarks.workloads import SHAPES, make_workload
from megatron_rl import MegatronWorker, Sample, WorkerConfig, WorkerGroup
from megatron_rl.losses import GRPOLoss

# Each variant's options, and the most that it may take of the default's time.
VARIANTS = {"fsdp": ({"backend": "fsdp"}, 1.5), "true_on_policy": ({"true_on_policy": True}, 2.0)}
# SmolLM2-135M, on which `make bench` runs.
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def random_model(folder: str) -> str:
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--dp", type=int, default=1, help="ranks of each; several run on Ray")
    parser.add_argument("--model", help="a folder or a hub name; by default, random weights of SmolLM2-135M's shape")
    parser.add_argument("--workload", default="cpu-grouped", choices=SHAPES)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--repeats", type=int, default=3, help="timed updates; the median is reported")
    options = parser.parse_args()
    changes, most_ratio = VARIANTS[options.variant]
    transformers.logging.disable_progress_bar()

    with ExitStack() as stack:
        path = options.model or random_model(stack.enter_context(tempfile.TemporaryDirectory()))
        vocab_size = transformers.AutoConfig.from_pretrained(path).vocab_size
        samples = [Sample(**row) for row in make_workload(options.workload, vocab_size)]
        common = {"model": {"path": path, "dtype": options.dtype}, "optimizer": {"lr": 0}, "device": options.device}
        common["packing"] = {"max_tokens": max(8192, *(len(one.prompt) + len(one.response) for one in samples))}
        build = MegatronWorker if options.dp == 1 else WorkerGroup
        workers = {
            name: stack.enter_context(build(WorkerConfig(**common, **own, parallel={"dp": options.dp})))
            for name, own in {"default": {}, options.variant: changes}.items()
        }
        seconds: dict[str, list[float]] = {name: [] for name in workers}
        norms = []
        for _ in range(options.repeats + 1):  # the first update builds the optimizer, and on a GPU compiles the kernels
            for name, worker in workers.items():
                started = time.perf_counter()
                norms.append(worker.train_step(samples, GRPOLoss())["grad_norm"])
                seconds[name].append(time.perf_counter() - started)
    if not math.isclose(min(norms), max(norms), rel_tol=1e-4 if options.dtype == "float32" else 5e-2):
        raise SystemExit(f"The gradient norms differ: {min(norms)} and {max(norms)}.")

    print(f"{options.workload}, {options.dtype}, {options.device}, dp={options.dp}")
    print(f"{'options':16}{'s/update':>10}{'fastest':>9}{'slowest':>9}{'time / default':>17}")
    ratios = {}
    for name, (_, *timed) in seconds.items():
        ratios[name] = statistics.median(own / base for own, base in zip(timed, seconds["default"][1:], strict=True))
        print(f"{name:16}{statistics.median(timed):10.2f}{min(timed):9.2f}{max(timed):9.2f}{ratios[name]:17.2f}")
    if ratios[options.variant] > most_ratio:
        raise SystemExit(f"{options.variant} takes over {most_ratio} times the default's time.")


if __name__ == "__main__":
    main()
