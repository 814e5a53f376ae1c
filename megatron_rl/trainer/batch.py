"""The samples of one rollout or evaluation, and what is reported about them."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from megatron_rl import Sample
from megatron_rl.trainer.data import Row


class Batch:
    """Attributes:
    samples: Those to train on. A response whose reward failed is not among them.
    graded: The row, text and reward of every response that was drawn.
    """

    def __init__(
        self,
        samples: list[Sample],
        graded: list[tuple[Row, str, float | None]],
        totals: dict[str, float],
        warnings: list[str],
    ) -> None:
        self.samples, self.graded, self.warnings, self._totals = samples, graded, warnings, totals
        sampled = [sample for sample in samples if "stopped" in sample.extra]
        groups = self._rewards().values()
        columns = {
            "reward/mean": [sample.extra["reward"] for sample in sampled if "reward" in sample.extra],
            "reward/uniform_fraction": [min(rewards) == max(rewards) for rewards in groups if len(rewards) > 1],
            "response/mean_tokens": [len(sample.response) for sample in samples],
            "response/cut_off_fraction": [not sample.extra["stopped"] for sample in sampled],
            "response/ready_made_fraction": ["stopped" not in sample.extra for sample in samples],
        }
        self._means = {name: fmean(values) for name, values in columns.items() if values}

    @property
    def metrics(self) -> dict[str, float]:
        """The means are of the first draw, since resampling selects by reward. Counts and times are of all draws."""
        speed = self._totals["tokens/generated"] / self._totals["time/generate"]
        return self._means | self._totals | {"perf/generated_tokens_per_second": speed}

    def uniform_groups(self) -> list[int]:
        return sorted(group for group, rewards in self._rewards().items() if min(rewards) == max(rewards))

    def is_uniform(self) -> bool:
        """Whether there are rewards, and they differ within no group."""
        return 0 < len(self.uniform_groups()) == len(self._rewards())

    def replace(self, groups: Sequence[int], others: "Batch") -> None:
        gone = set(groups)
        self.samples = [sample for sample in self.samples if sample.group not in gone] + others.samples
        self.graded += others.graded
        self.warnings += others.warnings
        for name, value in (others._totals | {"rollout/resampled_groups": len(groups)}).items():
            self._totals[name] = self._totals.get(name, 0) + value

    def _rewards(self) -> dict[Any, list[float]]:
        rewards = defaultdict(list)
        for sample in self.samples:
            if "reward" in sample.extra:
                rewards[sample.group].append(sample.extra["reward"])
        return rewards
