"""The attempts of one rollout or evaluation, and what is reported about them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from megatron_rl import Sample
from megatron_rl.trainer.attempts import Turn
from megatron_rl.trainer.data import Row
from megatron_rl.trainer.reward_script import Failure


@dataclass(kw_only=True)
class Response:
    """One attempt at a row: a completion, a whole episode, or the row's ready-made response.

    Attributes:
        samples: To train on. There are none if the attempt or its reward failed.
        turns: The text of each of the model's turns.
        stopped: Whether the model ended the attempt itself. None if the response is ready-made, or its episode failed.
        reward: None if it failed, or if the run has no reward.
        failure: Why its episode or its reward failed, if one did. `reward_failed` says which.
        conversation: Decodes the prompt, the turns and what the model observed.
        extra: What the rollout function and the reward have said about the attempt, beside its reward.
        logged: The numbers of `extra` that go into the metrics.
        weight_version: The oldest that took a turn. Unlike the samples, this outlasts a failure.
    """

    row: Row
    group: int
    samples: list[Sample]
    turns: list[str] = field(default_factory=list)
    generated_tokens: int = 0
    stopped: bool | None = None
    reward: float | None = None
    failure: Failure | None = None
    reward_failed: bool = False
    conversation: Callable[[], tuple[Turn, ...]] = tuple
    extra: dict[str, Any] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)
    weight_version: int | None = None

    @property
    def is_ready_made(self) -> bool:
        return self.stopped is None and self.failure is None

    @property
    def text(self) -> str:
        return "\n\n".join(self.turns)


class Batch:
    """Attributes:
    responses: Those that the step learns from, with the failed ones.
    drawn: Those, and any that were resampled.
    """

    def __init__(self, responses: list[Response], totals: dict[str, float], warnings: list[str]) -> None:
        self.responses, self.drawn, self.warnings, self.totals = responses, list(responses), warnings, totals
        self._means = means(responses)

    @property
    def samples(self) -> list[Sample]:
        return [sample for response in self.responses for sample in response.samples]

    @property
    def episodes(self) -> list[int]:
        """For each sample, the number of its attempt."""
        return [number for number, response in enumerate(self.responses) for _ in response.samples]

    @property
    def metrics(self) -> dict[str, float]:
        """The means are of the first draw, since resampling selects by reward. Counts and times are of all draws."""
        speed = self.totals["tokens/generated"] / self.totals["time/generate"]
        return self._means | self.totals | {"perf/generated_tokens_per_second": speed}

    def uniform_groups(self) -> list[int]:
        """Those that teach nothing: all their samples have one reward, and none has advantages of its own."""
        rewards, taught = defaultdict(set), {one.group for one in self.samples if one.advantages is not None}
        for response in self.responses:
            for sample in response.samples if response.reward is not None else ():
                rewards[response.group].add(sample.extra["reward"])
        return sorted(group for group, found in rewards.items() if len(found) == 1 and group not in taught)

    def is_uniform(self) -> bool:
        """Whether there are rewards, and they differ within no group."""
        return 0 < len(self.uniform_groups()) == len({one.group for one in self.responses if one.reward is not None})

    def replace(self, groups: Sequence[int], others: "Batch") -> None:
        gone = set(groups)
        self.responses = [response for response in self.responses if response.group not in gone] + others.responses
        self.drawn += others.drawn
        self.warnings += others.warnings
        for name, value in (others.totals | {"rollout/resampled_groups": len(groups)}).items():
            self.totals[name] = self.totals.get(name, 0) + value


def means(responses: Sequence[Response]) -> dict[str, float]:
    """An attempt counts once, however many samples it has. Only `response/mean_tokens` is a mean over samples."""
    usable, groups = [response for response in responses if response.samples], defaultdict(list)
    for response in responses:
        if response.reward is not None:
            groups[response.group].append(response.reward)
    columns: dict[str, Sequence[float]] = {
        "reward/mean": [response.reward for response in responses if response.reward is not None],
        "reward/uniform_fraction": [min(rewards) == max(rewards) for rewards in groups.values() if len(rewards) > 1],
        "response/mean_tokens": [len(sample.response) for response in usable for sample in response.samples],
        "response/cut_off_fraction": [not response.stopped for response in usable if response.stopped is not None],
        "response/ready_made_fraction": [response.stopped is None for response in usable],
    }
    if any(dropped := ["dropped_error" in response.extra for response in usable]):
        columns["response/dropped_error_fraction"] = dropped
    extras = defaultdict(list)
    for response in usable:
        for name, value in response.logged.items():
            extras[f"reward/extra/{name}"].append(value)
    found = {name: fmean(values) for name, values in columns.items() if values}
    return found | {name: mean_of(values) for name, values in sorted(extras.items())}


def mean_of(values: Sequence[float]) -> float:
    """Unlike `fmean`, this does not round equal values, and gives NaN where their sum is no number."""
    try:
        return values[0] if len(set(values)) == 1 else fmean(values)
    except (OverflowError, ValueError):
        return math.nan


def pass_rates(responses: Sequence[Response], ks: Iterable[int], threshold: float) -> dict[str, float]:
    """The chance that one of k attempts passes, by the unbiased estimator of Chen et al. (2021). No failure passes."""
    attempts = Counter(response.group for response in responses)
    least = threshold - 1e-6  # a reward may be a sum that rounds down
    passed = Counter(one.group for one in responses if one.samples and one.reward is not None and one.reward >= least)
    return {
        f"pass@{k}": fmean(1 - math.comb(n - passed[group], k) / math.comb(n, k) for group, n in attempts.items())
        for k in ks
        if attempts
    }


def fill(samples: Sequence[Sample], field: str, values: Sequence[Any]) -> list[Sample]:
    pairs = zip(samples, values, strict=True)
    return [sample.replace(**{field: value}) if getattr(sample, field) is None else sample for sample, value in pairs]
