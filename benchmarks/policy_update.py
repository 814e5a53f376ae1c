"""Time one GRPO update (forward, backward, clip, AdamW) in fp32 on the CPU, beside TRL, stock Megatron and the floor.

Every system loads once in its own process and warms up on shortened samples. Then they take turns on each seed's
samples, from the same weights. A time is reported only if that update's whole gradient agrees with the first system's.
The floor is the necessary arithmetic, at the matrix rate measured just before the seed's turns.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from benchmarks.agreement import largest_error
from benchmarks.floor import cpu_name, matrix_rate, necessary_flops
from benchmarks.systems import NAMES
from benchmarks.systems.base import Setup
from benchmarks.turns import Player, Turn
from benchmarks.workloads import make_workload, shortened
from megatron_rl.bridges.registry import read_family

TOLERANCE = 1e-3  # of any one tensor's gradient
WORKLOADS = ("cpu-grouped", "cpu-unshared")
_COLUMNS = "{:14}{:8}{:14}{:>9}{:>16}{:>10}{:>16}{:>16}"


class Row(NamedTuple):
    system: str
    seconds: float
    share_of_floor: float
    peak_gib: float | None = None
    speed_over_trl: float | None = None
    gradient_error: float | None = None

    def show(self, workload: str, seed: object) -> None:
        formats = ("{}", "{:.2f}", "{:.0%}", "{:.1f}", "{:.2f}x", "{:.1e}")
        cells = ["-" if value is None else form.format(value) for form, value in zip(formats, self, strict=True)]
        print(_COLUMNS.format(workload, str(seed), *cells), flush=True)


def compare(players: dict[str, Player], samples: list[dict], floor: float, repeats: int) -> Iterator[Row]:
    """Yield each system's row as soon as its last turn is over."""
    turns: dict[str, list[Turn]] = {label: [] for label in players}
    first, trl = next(iter(players)), None
    with tempfile.TemporaryDirectory() as folder:
        for label in [*players] * repeats:
            file, error = Path(folder, "first" if label == first else "other"), None
            turns[label].append(players[label].take_turn(samples, file))
            if label != first:
                error, name = largest_error(load_file(file), load_file(file.with_name("first")))
                if error > TOLERANCE:
                    raise SystemExit(f"The gradients of {label} and {first} differ by {error:.1e} in {name}.")
            if len(turns[label]) == repeats:
                seconds = statistics.median(turn.seconds for turn in turns[label])
                trl = seconds if label == "trl" else trl
                peak = max(turn.peak_bytes for turn in turns[label]) / 2**30
                yield Row(label, seconds, floor / seconds, peak, trl and trl / seconds, error)


def medians(rows: list[Row]) -> Iterator[Row]:
    """Take each column's own median, so that a ratio is one of neighbouring turns. The error is the largest."""
    for system in dict.fromkeys(row.system for row in rows):
        _, *columns, errors = zip(*(row for row in rows if row.system == system), strict=True)
        middles = [None if None in column else statistics.median(column) for column in columns]
        yield Row(system, *middles, None if None in errors else max(errors))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=WORKLOADS, help=f"of {', '.join(WORKLOADS)}")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense model with unscaled RoPE")
    add("--systems", nargs="+", choices=NAMES, default=["trl", "ours", "megatron"])
    add("--seeds", "--seed", nargs="+", type=int, default=[0, 1, 2])
    add("--repeats", type=int, default=1, help="timed updates per seed; their median counts")
    add("--max-tokens", type=int, help="our packing.max_tokens; by default the worker's own")
    add("--megatron-max-tokens", type=int, default=2048, help="in a micro-batch of stock Megatron")
    add("--trl-micro-batch", type=int, default=1, help="1 pads least")
    add("--trl-generation-batch", type=int, help="the samples whose prompts are padded alike; by default the step's")
    add("--sweep-trl", action="store_true", help="time only TRL, and beside it micro/generation batches 2/16 4/16 1/8")
    options = parser.parse_args(arguments)
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    for name, value in vars(options).items():
        if type(value) is int and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    return options


def line_up(options: argparse.Namespace) -> dict[str, tuple[str, Setup]]:
    """Return each row's label, with its system and setup. TRL goes first, as the others are compared with it."""

    def trl(micro_batch: int, generation_batch: int | None) -> tuple[str, Setup]:
        return "trl", Setup(options.model, micro_batch=micro_batch, generation_batch=generation_batch)

    every = {
        "trl": trl(options.trl_micro_batch, options.trl_generation_batch),
        "ours": ("ours", Setup(options.model, max_tokens=options.max_tokens)),
        "megatron": ("megatron", Setup(options.model, max_tokens=options.megatron_max_tokens)),
        "transformers": ("transformers", Setup(options.model)),
    }
    if options.sweep_trl:
        return {"trl": every["trl"]} | {f"trl {m}/{g}": trl(m, g) for m, g in ((2, 16), (4, 16), (1, 8))}
    return {label: entry for label, entry in every.items() if label in options.systems}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each run
    vocab_size = read_family(options.model, "lm").hf.vocab_size
    print(f"{options.model} in fp32, with torch {torch.__version__} on {cpu_name()}", flush=True)
    rates = []
    with ExitStack() as cleanup:
        players = {label: Player(*entry, cleanup) for label, entry in line_up(options).items()}
        for player in players.values():
            player.take_turn(shortened(make_workload("cpu-grouped", vocab_size), 32))
        titles = "workload", "seed", "system", "s/update", "share of floor", "peak GiB", "speed over TRL"
        print(_COLUMNS.format(*titles, "gradient error"), flush=True)
        for workload in options.workloads:
            rows = []
            for seed in options.seeds:
                samples = make_workload(workload, vocab_size, seed)
                rates.append(matrix_rate())
                rows.append(floor := Row("floor", necessary_flops(options.model, samples) / rates[-1], 1))
                floor.show(workload, seed)
                for row in compare(players, samples, floor.seconds, options.repeats):
                    row.show(workload, seed)
                    rows.append(row)
            for row in medians(rows):
                row.show(workload, "median")
    print(f"The matrix rate was {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f} GFLOP/s.")
    if len(players) == 1:
        print("With one system, no gradient was checked.")


if __name__ == "__main__":
    main()
