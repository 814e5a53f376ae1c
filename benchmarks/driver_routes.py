"""Time what the driver does for a step with routes, and measure its memory, beside an earlier commit's driver.

The step has 1,280 samples of 2,048 tokens in groups of 16, with the routes of 48 layers and top 8.
The driver checks and plans the step, and puts the batches into a private Ray cluster's object store.
No worker starts. Checking the routes' values is in the time of 54e4c8a, but today's code leaves it to the ranks.
"""

import argparse
import dataclasses
import json
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.commits import run_in_tree
from benchmarks.driver_scale import COSTS, make_world
from megatron_rl import MegatronWorker, Sample
from megatron_rl.dispatch.cluster import Ranks, connected
from megatron_rl.dispatch.modes import World
from megatron_rl.losses import GRPOLoss
from megatron_rl.packing.validate import Routers

SAMPLES, GROUP, PROMPT, RESPONSE, LAYERS, EXPERTS, TOP_K = 1280, 16, 512, 1536, 48, 128, 8
MAX_SHARE_OF_TIME, MAX_COPIES = 0.25, 1.2


def make_step() -> list[Sample]:
    """A group agrees on its prompt's routes, except for one sample, which an engine prefilled in another batch."""
    rng, samples = np.random.default_rng(0), []
    choices = rng.random((1 << 16, EXPERTS)).argsort()[:, :TOP_K].astype(np.uint8)

    def routes(tokens: int) -> np.ndarray:
        return choices.take(rng.integers(len(choices), size=(tokens, LAYERS)), 0)

    for group in range(SAMPLES // GROUP):
        prompt, shared = rng.integers(COSTS.vocab_size, size=PROMPT), routes(PROMPT)
        for member in range(GROUP):
            agreed = PROMPT if member else rng.integers(PROMPT)
            old, rollout = -rng.random((2, RESPONSE), dtype=np.float32)
            sample = Sample(
                prompt=prompt,
                response=rng.integers(COSTS.vocab_size, size=RESPONSE),
                advantages=rng.normal(),
                old_logprobs=old,
                rollout_logprobs=rollout,
                routed_experts=np.concatenate([shared[:agreed], routes(PROMPT + RESPONSE - 1 - agreed)]),
                group=group,
            )
            samples.append(sample)
    return samples


def step(world: World, samples: list[Sample]) -> tuple[float, float]:
    """Do all that `WorkerGroup.train_step` does before the ranks start. Return the seconds to plan and to store."""
    marks = vars(MegatronWorker.train_step)
    spec = marks.get("dispatch_spec") or marks["route"]  # its name at 54e4c8a
    started = time.perf_counter()
    calls = spec.split(world, spec.bind((samples, GRPOLoss()), {}))
    planned = time.perf_counter()
    references = Ranks.share(calls)
    stored = time.perf_counter()
    del references
    time.sleep(1)  # the store frees them, as it would while the next rollout runs
    return planned - started, stored - planned


def resident_bytes(kind: str) -> int:
    return 1024 * int(re.findall(rf"{kind}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def measure(ranks: int, repeats: int) -> dict[str, float]:
    """The resident memory includes the pages of the object store that this process writes."""
    costs = dataclasses.replace(COSTS, routers=Routers([True] * LAYERS, EXPERTS, TOP_K))
    routed, world = make_step(), make_world(ranks, 16384, costs)
    plain = [sample.replace(routed_experts=None) for sample in routed]
    with connected():
        Ranks.share([None])
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes("VmRSS")
        first = sum(step(world, routed))
        added = resident_bytes("VmHWM") - before
        steps = [step(world, routed) for _ in range(repeats)]
        without = [step(world, plain) for _ in range(repeats)]
    plan, store = map(statistics.median, zip(*steps, strict=True))
    return {
        "seconds": statistics.median(map(sum, steps)),
        "plan": plan,
        "store": store,
        "first": first,
        "without": statistics.median(map(sum, without)),
        "plan_without": statistics.median(plan for plan, _ in without),
        "copies": added / sum(sample.routed_experts.nbytes for sample in routed),
    }


def run_side(tree: Path, commit: str | None, ranks: int, repeats: int) -> dict[str, float]:
    program = (
        "import json, pathlib; from benchmarks.driver_routes import measure;"
        f"pathlib.Path('found.json').write_text(json.dumps(measure({ranks}, {repeats})))"
    )
    run_in_tree(tree, commit, "-c", program)
    name, found = commit or "working tree", json.loads((tree / "found.json").read_text())
    print(
        f"{name}: {found['seconds']:.2f} s a step ({found['plan']:.2f} s to check and plan, {found['store']:.2f} s to "
        f"store), {found['seconds'] / found['without']:.1f}x the {found['without']:.2f} s without routes\n"
        f"  the plan alone takes {found['plan'] / found['plan_without']:.1f}x as long as without routes\n"
        f"  the first step takes {found['first']:.2f} s, and adds {found['copies']:.2f} copies of the routes",
        flush=True,
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="54e4c8a", help="what the working tree is compared with")
    parser.add_argument("--repeats", type=int, default=5, help="timed steps after the first; the median is reported")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64], help="the numbers of DP ranks")
    options = parser.parse_args()
    for ranks in options.ranks:
        print(f"\n{ranks} DP ranks")
        with tempfile.TemporaryDirectory() as folder:
            theirs = run_side(Path(folder, "before"), options.commit, ranks, options.repeats)
            ours = run_side(Path(folder, "after"), None, ranks, options.repeats)
        share = ours["seconds"] / theirs["seconds"]
        verdict = "Within" if share <= MAX_SHARE_OF_TIME and ours["copies"] <= MAX_COPIES else "NOT within"
        print(f"A step takes {share:.1%} of the time that {options.commit} takes.")
        print(f"{verdict} the target of {MAX_SHARE_OF_TIME:.0%} of that time and {MAX_COPIES} copies of the routes.")


if __name__ == "__main__":
    main()
