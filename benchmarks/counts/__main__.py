"""Count one full micro-batch of a real job, on the CUDA path and without values. These are counts, and not times."""

import argparse
import os
import sys
from collections.abc import Iterator

from benchmarks.counts.step import JOBS, Counts, by_kind, count_step
from megatron_rl import InputError


def report(counts: Counts, lines: int) -> Iterator[str]:
    def gib(size: int) -> str:
        return f"{size / 2**30:.2f} GiB"

    kernels, moved = by_kind(counts.kernels), by_kind(counts.moved)
    yield f"Memory at rest        {gib(counts.resting)}"
    yield f"Peak memory           {gib(counts.resting + counts.activations)}"
    yield f"Activations           {gib(counts.activations)}, where `plan` allows {gib(counts.planned)}"
    yield f"After offload_to_cpu  {gib(counts.after_offload)}"
    yield f"Host operators        {counts.operators:,}"
    yield f"Host waits            {counts.waits.total()}, and {counts.waits_in_layers} of them inside the layers"
    for (site, cause), count in counts.waits.most_common(lines):
        yield f"  {count:7,}  {site}: {cause}"
    yield f"Kernels               {kernels.total():,}"
    for kind, size in moved.most_common():
        yield f"  {kernels[kind]:7,}  {size / 1e9:7.1f} GB  {kind}"
    yield "The elementwise kernels that move most"
    for key in [key for key, _ in counts.moved.most_common() if key[0] == "elementwise"][:lines]:
        yield f"  {counts.kernels[key]:7,}  {counts.moved[key] / 1e9:7.1f} GB  {key[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("overrides", nargs="*", help="changes to the worker's options, such as model.recompute=full")
    parser.add_argument("--lines", type=int, default=8, help="how many lines of source to list")
    options = parser.parse_args()
    try:
        counts = count_step(options.job, options.overrides)
    except InputError as error:
        parser.error(str(error))
    print(" ".join([options.job, *options.overrides]), *report(counts, options.lines), sep="\n", end="\n\n")
    sys.stdout.flush()
    os._exit(0)  # the other ranks do not exist, so there is nothing to shut down


if __name__ == "__main__":
    main()
