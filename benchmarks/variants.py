"""Time a policy update beside one with the default options: on FSDP, in True On-Policy mode, or a hybrid's unshared.

The two take turns, so that a drift in the machine's speed meets both. No time is reported unless their gradient norms
agree, and the run fails if the ratio of their times is outside the variant's bounds.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.workloads import SHAPES, make_workload
from megatron_rl import MegatronWorker, Sample, WorkerConfig, WorkerGroup
from megatron_rl.losses import GRPOLoss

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
# A small Qwen3.5, in which three layers in four are Gated DeltaNets. Its heads have the published widths.
HYBRID_SHAPE = SHAPE | {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}


class Variant(NamedTuple):
    """Its options, the least and the most that it may take of the default's time, and the random model's config."""

    options: dict[str, Any]
    least_ratio: float = 0.0
    most_ratio: float = math.inf
    config: Callable[[], Any] = lambda: transformers.LlamaConfig(**SHAPE)


VARIANTS = {
    "fsdp": Variant({"backend": "fsdp"}, most_ratio=1.5),
    "true_on_policy": Variant({"true_on_policy": True}, most_ratio=2.0),
    "hybrid_unshared": Variant(
        {"packing": {"share_prefixes": False}},
        least_ratio=2.0,
        config=lambda: transformers.Qwen3_5TextConfig(**HYBRID_SHAPE),
    ),
}


def random_model(folder: str, config: Any) -> str:
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--dp", type=int, default=1, help="ranks of each; several run on Ray")
    parser.add_argument("--model", help="a folder or a hub name; by default, a small model with random weights")
    parser.add_argument("--workload", default="cpu-grouped", choices=SHAPES)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--repeats", type=int, default=3, help="timed updates; the median is reported")
    options = parser.parse_args()
    variant = VARIANTS[options.variant]
    transformers.logging.disable_progress_bar()

    with ExitStack() as stack:
        path = options.model or random_model(stack.enter_context(tempfile.TemporaryDirectory()), variant.config())
        vocab_size = transformers.AutoConfig.from_pretrained(path).get_text_config().vocab_size
        samples = [Sample(**row) for row in make_workload(options.workload, vocab_size)]
        common = {"model": {"path": path, "dtype": options.dtype}, "optimizer": {"lr": 0}, "device": options.device}
        common["parallel"] = {"dp": options.dp}
        packing = {"max_tokens": max(8192, *(len(one.prompt) + len(one.response) for one in samples))}
        build = MegatronWorker if options.dp == 1 else WorkerGroup
        workers = {
            name: stack.enter_context(
                build(WorkerConfig(**common | own | {"packing": packing | own.get("packing", {})}))
            )
            for name, own in {"default": {}, options.variant: variant.options}.items()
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
    if ratios[options.variant] > variant.most_ratio:
        raise SystemExit(f"{options.variant} takes over {variant.most_ratio} times the default's time.")
    if ratios[options.variant] < variant.least_ratio:
        raise SystemExit(f"The default is less than {variant.least_ratio} times as fast as {options.variant}.")


if __name__ == "__main__":
    main()
