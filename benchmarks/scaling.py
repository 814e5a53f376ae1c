"""Time one update of a workload and of ten times as many samples, and compare the worker's peak memory.

The larger step has ten copies of the workload with other token ids, so the copies share nothing. A micro-batch must be
smaller than the workload: memory grows with the samples until the first one is full.
"""

import argparse
import statistics
from contextlib import ExitStack

from benchmarks.floor import cpu_name
from benchmarks.systems.base import Setup
from benchmarks.turns import Player
from benchmarks.workloads import make_workload
from megatron_rl.bridges.registry import read_family

COPIES, MOST_TIME, MOST_MEMORY = 10, 11, 1.05


def renamed(sample: dict, shift: int, vocab_size: int) -> dict:
    return sample | {key: [(token + shift) % vocab_size for token in sample[key]] for key in ("prompt", "response")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=2048)
    options = parser.parse_args()
    vocab_size = read_family(options.model, "lm").hf.vocab_size
    few = make_workload("cpu-grouped", vocab_size)
    many = [renamed(sample, shift, vocab_size) for shift in range(COPIES) for sample in few]
    with ExitStack() as cleanup:
        player = Player("ours", Setup(options.model, max_tokens=options.max_tokens), cleanup)
        _, before, large, after = (player.take_turn(samples) for samples in (few, few, many, few))
    seconds, peak = statistics.mean((before.seconds, after.seconds)), before.peak_bytes
    time, memory = large.seconds / seconds, large.peak_bytes / peak
    print(f"{options.model} on {cpu_name()}, in micro-batches of {options.max_tokens} tokens")
    print(f"{len(few):4} samples {seconds:7.1f} s {peak / 2**30:5.2f} GiB")
    print(f"{len(many):4} samples {large.seconds:7.1f} s {large.peak_bytes / 2**30:5.2f} GiB")
    print(f"{time:.1f}x the time, and {memory:.2f}x the memory")
    if time > MOST_TIME or memory > MOST_MEMORY:
        raise SystemExit(f"That is over {MOST_TIME}x or {MOST_MEMORY}x.")


if __name__ == "__main__":
    main()
