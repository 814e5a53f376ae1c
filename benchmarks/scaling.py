"""Time one update of a workload and of ten times as many samples, and compare the worker's peak memory.

The larger step has ten copies of the workload with other token ids, so the copies share nothing. A micro-batch must be
smaller than the workload: memory grows with the samples until the first one is full.

The resident size includes the holes in glibc's heap. So a second process, in which glibc returns each freed tensor at
once, measures the memory in use. That makes it slower, so it is not timed.
"""

import argparse
import os
import statistics
from contextlib import ExitStack

from benchmarks.floor import cpu_name
from benchmarks.systems.base import Setup
from benchmarks.turns import Player, Turn
from benchmarks.workloads import make_workload
from megatron_rl.bridges.registry import read_family

COPIES, MOST_TIME, MOST_MEMORY = 10, 11, 1.05


def renamed(sample: dict, shift: int, vocab_size: int) -> dict:
    return sample | {key: [(token + shift) % vocab_size for token in sample[key]] for key in ("prompt", "response")}


def take_turns(setup: Setup, *steps: list[dict]) -> list[Turn]:
    """In a new process, which warms up on the first step."""
    with ExitStack() as cleanup:
        player = Player("ours", setup, cleanup)
        return [player.take_turn(samples) for samples in (steps[0], *steps)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=2048)
    options = parser.parse_args()
    vocab_size = read_family(options.model, "lm").hf.vocab_size
    few = make_workload("cpu-grouped", vocab_size)
    many = [renamed(sample, shift, vocab_size) for shift in range(COPIES) for sample in few]
    setup = Setup(options.model, max_tokens=options.max_tokens)
    before, large, after = take_turns(setup, few, many, few)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    used_by_few, used_by_many = (turn.peak_bytes for turn in take_turns(setup, few, many))
    seconds = statistics.mean((before.seconds, after.seconds))
    time, memory = large.seconds / seconds, used_by_many / used_by_few
    print(f"{options.model} on {cpu_name()}, in micro-batches of {options.max_tokens} tokens")
    for count, taken, used, resident in (
        (len(few), seconds, used_by_few, before.peak_bytes),
        (len(many), large.seconds, used_by_many, large.peak_bytes),
    ):
        print(f"{count:4} samples {taken:7.1f} s {used / 2**30:5.2f} GiB in use {resident / 2**30:5.2f} GiB resident")
    print(f"{time:.1f}x the time, and {memory:.2f}x the memory in use")
    if time > MOST_TIME or memory > MOST_MEMORY:
        raise SystemExit(f"That is over {MOST_TIME}x or {MOST_MEMORY}x.")


if __name__ == "__main__":
    main()
