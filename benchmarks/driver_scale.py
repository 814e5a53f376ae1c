"""Time what the driver does for one large step: 8,192 samples of up to 32k tokens, over 64 DP ranks.

No worker starts. The driver's own dispatch checks the samples, plans the step and cuts the batches, for a model with
the costs of Qwen3-30B-A3B. The balance is then counted anew, from the packs that the ranks would build.
"""

import argparse
import pickle
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.dispatch.modes import World
from megatron_rl.losses import GRPOLoss
from megatron_rl.packing.pack import build_pack
from megatron_rl.packing.plan import ModelCosts
from megatron_rl.ranks import ParallelInfo

if TYPE_CHECKING:  # driver_routes imports this file under a commit that lacks the name
    from megatron_rl.packing.plan import RankBatch

SAMPLES, RANKS, LONGEST, GROUP = 8192, 64, 32768, 16
COSTS = ModelCosts(vocab_size=151936, attention_pair=2 * 4096 * 48 / 2.73e9, head_token=2048 * 151936 / 2.73e9)
MAX_SECONDS, MAX_IMBALANCE = 1.0, 1.03


class Draws:
    """Random samples. `scale` divides every length, for a quick test of the same shapes."""

    def __init__(self, seed: int, scale: int) -> None:
        self.rng, self.scale, self.longest = np.random.default_rng(seed), scale, LONGEST // scale

    def tokens(self, median: float, spread: float, most: int = LONGEST) -> np.ndarray:
        length = min(median * self.rng.lognormal(0, spread), most) / self.scale
        return self.rng.integers(COSTS.vocab_size, size=max(1, round(length)))

    def sample(self, prompt: np.ndarray, response: np.ndarray) -> Sample:
        response = response[: self.longest - len(prompt)]
        old, rollout = -self.rng.random((2, len(response)), dtype=np.float32)
        advantage = self.rng.normal()
        return Sample(
            prompt=prompt, response=response, advantages=advantage, old_logprobs=old, rollout_logprobs=rollout
        )

    def group(self, prompt: np.ndarray, size: int) -> Iterator[Sample]:
        """A hard prompt has long responses throughout, and responses start in a few common ways."""
        median, openings = 3000 * self.rng.lognormal(0, 0.6), [self.tokens(8, 1.0) for _ in range(3)]
        for _ in range(size):
            yield self.sample(prompt, np.concatenate([openings[self.rng.integers(3)], self.tokens(median, 0.7)]))


def grouped(draws: Draws) -> Iterator[Sample]:
    while True:
        yield from draws.group(draws.tokens(600, 0.8, 8192), GROUP)


def unshared(draws: Draws) -> Iterator[Sample]:
    header = draws.tokens(3, 0)
    while True:
        yield from draws.group(np.concatenate([header, draws.tokens(600, 0.8, 8192)]), 1)


def system_prompt(draws: Draws) -> Iterator[Sample]:
    """One system prompt over the whole step."""
    system = draws.tokens(2000, 0)
    while True:
        yield from draws.group(np.concatenate([system, draws.tokens(300, 0.8, 8192)]), GROUP // 2)


def multi_turn(draws: Draws) -> Iterator[Sample]:
    """Four environments with a system prompt each. A task has four episodes, and each turn of them is a sample."""
    systems = [draws.tokens(1500, 0.3) for _ in range(4)]
    while True:
        task = np.concatenate([systems[draws.rng.integers(4)], draws.tokens(300, 0.8, 8192)])
        for _ in range(4):
            history = task
            for _ in range(draws.rng.geometric(1 / 6)):
                if len(history) < draws.longest:
                    yield (turn := draws.sample(history, draws.tokens(400, 0.9)))
                    history = np.concatenate([history, turn.response.numpy(), draws.tokens(200, 1.0)])


SHAPES: dict[str, Callable[[Draws], Iterator[Sample]]] = {
    "grouped": grouped,
    "unshared": unshared,
    "system-prompt": system_prompt,
    "multi-turn": multi_turn,
}


def make_step(shape: str, count: int, seed: int = 0, scale: int = 1) -> list[Sample]:
    draws = Draws(seed, scale)
    samples = [sample for _, sample in zip(range(count), SHAPES[shape](draws), strict=False)]
    return [samples[index] for index in draws.rng.permutation(count)]


class Work(NamedTuple):
    tokens: int
    cost: float


def work(batch: "RankBatch", costs: ModelCosts) -> Work:
    """Count from the packs: a token attends to as many keys as its position says."""
    packs = [build_pack([batch[at] for at in members], share=True) for members in batch.micro_batches if members]
    tokens = sum(pack.computed_tokens for pack in packs)
    pairs, targets = sum(int(pack.positions.sum()) for pack in packs), sum(len(pack.targets) for pack in packs)
    return Work(tokens, tokens + costs.attention_pair * pairs + costs.head_token * targets)


def make_world(ranks: int, max_tokens: int, costs: ModelCosts) -> World:
    config = WorkerConfig(model={"path": "unused"}, parallel={"dp": ranks}, packing={"max_tokens": max_tokens})
    alone = {f"{axis}_{name}": at for axis in ("tp", "pp", "cp", "ep") for at, name in enumerate(("rank", "size"))}
    places = [ParallelInfo(rank=at, world_size=ranks, dp_rank=at, dp_size=ranks, **alone) for at in range(ranks)]
    return World(config, places, costs)


def dispatch(world: World, samples: Sequence[Sample]) -> list["RankBatch"]:
    """What `WorkerGroup.train_step` does before it sends anything."""
    spec = MegatronWorker.train_step.dispatch_spec
    return [call.args[0] for call in spec.split(world, spec.bind((samples, GRPOLoss()), {}))]


def timed(action: Callable[[], object], repeats: int) -> list[float]:
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return seconds


def measure(world: World, shape: str, seed: int, repeats: int) -> bool:
    samples = make_step(shape, SAMPLES, seed)
    planning = timed(lambda: dispatch(world, samples), repeats)
    batches, sizes = dispatch(world, samples), []
    [pickling] = timed(lambda: sizes.extend(len(pickle.dumps(batch, protocol=5)) for batch in batches), 1)
    tokens, costs = zip(*(work(batch, COSTS) for batch in batches), strict=True)
    lengths = [len(sample.prompt) + len(sample.response) for sample in samples]
    seconds, imbalance = statistics.median(planning), max(costs) / statistics.mean(costs)
    print(
        f"{shape}: {sum(lengths) / 1e6:.1f}M tokens (median {statistics.median(lengths):.0f}, longest {max(lengths)}), "
        f"{sum(tokens) / 1e6:.1f}M computed, {len(batches[0].micro_batches)} micro-batches a rank\n"
        f"  check, plan and cut  {seconds:.2f} s (from {min(planning):.2f} to {max(planning):.2f})\n"
        f"  busiest rank         {imbalance - 1:.2%} over the mean cost\n"
        f"  serialize the batches {pickling:.2f} s for {sum(sizes) / 2**20:.0f} MiB",
        flush=True,
    )
    return seconds < MAX_SECONDS and imbalance <= MAX_IMBALANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--repeats", type=int, default=5, help="timed plans; the median is reported")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"there is no shape {min(unknown)!r}")
    world = make_world(RANKS, LONGEST, COSTS)
    if missed := [shape for shape in options.shapes if not measure(world, shape, options.seed, options.repeats)]:
        raise SystemExit(f"Over {MAX_SECONDS:g} s, or {MAX_IMBALANCE - 1:.0%} off balance: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
