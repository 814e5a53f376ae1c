"""Where the loop gets each step's graded groups, and the stream that draws them in turn with training."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from statistics import fmean
from typing import Any, Protocol

from megatron_rl.trainer.batch import Batch
from megatron_rl.trainer.rollouts import EngineHost
from megatron_rl.trainer.sampler import Engine, Sampler


class RolloutStream(Protocol):
    def take(self, *, version: int, steps_left: int) -> Batch:
        """Return the graded groups for a step from the weights of `version`. `steps_left` counts this step too."""

    def aside(self) -> AbstractContextManager[Engine]:
        """Lend the engine, which has the current weights for the length of the block."""

    def state(self) -> dict[str, Any]:
        """Return what `restore` needs to go on with the prompts that have not been taken."""

    def restore(self, state: Mapping[str, Any]) -> None: ...


class StepStream:
    """Draws a step's groups together and in a fixed order, so that a run on the embedded engine resumes exactly.

    It draws in the caller's thread, where a blocked episode can be interrupted.
    """

    def __init__(self, sampler: Sampler, host: EngineHost) -> None:
        self._sampler, self._host = sampler, host

    def take(self, *, version: int, steps_left: int) -> Batch:
        with self._host.turn() as metrics:
            batch = self._sampler.rollout(self._host.engine)
        batch.totals = metrics | staleness_metrics(batch, version) | batch.totals
        return batch

    @contextmanager
    def aside(self) -> Iterator[Engine]:
        with self._host.aside():
            yield self._host.engine

    def state(self) -> dict[str, Any]:
        return self._sampler.state() | self._host.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._sampler.restore(state)
        self._host.restore(state)


def staleness_metrics(batch: Batch, version: int) -> dict[str, float]:
    ages = [version - sample.weight_version for sample in batch.samples if sample.weight_version is not None]
    if not ages:
        return {}
    return {
        "rollout/weight_version": version - max(ages),
        "rollout/staleness": max(ages),
        "rollout/mean_staleness": fmean(ages),
    }
