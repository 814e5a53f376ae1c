"""Where the loop gets each step's graded groups, and when they are drawn: in turn with training, or during it."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from megatron_rl.background import in_background
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.batch import Batch
from megatron_rl.trainer.rollouts import EngineHost
from megatron_rl.trainer.sampler import Engine, Sampler

_SECONDS_TO_STOP = 10


class RolloutStream(Protocol):
    def take(self, count: int, *, version: int, is_last: bool) -> Batch:
        """Return `count` graded groups, for a step from the weights of `version`. No call follows the last."""

    def aside(self) -> AbstractContextManager[Engine]:
        """Lend the engine, with the current weights, and leave the stream's own draws as they would have been."""

    def state(self) -> dict[str, Any]:
        """Return what `restore` needs to go on from the first group that has not been taken."""

    def restore(self, state: Mapping[str, Any]) -> None: ...


class StepStream:
    """Draws a step's groups together and in a fixed order, so that a run on the embedded engine resumes exactly.

    Args:
        steps_ahead: With 1, a thread draws the next step's groups while the caller trains. Any other draw runs in the
            caller's thread, where a blocked episode can be interrupted.
    """

    def __init__(self, sampler: Sampler, host: EngineHost, cleanup: ExitStack, *, steps_ahead: int) -> None:
        self._sampler, self._host, self._steps_ahead = sampler, host, steps_ahead
        self._ahead: Future[Batch] | None = None
        self._state_before_ahead: dict[str, Any] = {}
        cleanup.callback(self._drop_ahead)

    def take(self, count: int, *, version: int, is_last: bool) -> Batch:
        self._wait()
        batch, self._ahead = self._ahead.result() if self._ahead else None, None
        with self._host.turn() as metrics:
            batch = batch or self._sampler.rollout(self._host.engine, count)
            if self._steps_ahead and not is_last:
                self._state_before_ahead = self.state()
                self._ahead = in_background(lambda: self._sampler.rollout(self._host.engine, count))
        if versions := [sample.weight_version for sample in batch.samples if sample.weight_version is not None]:
            metrics |= {"rollout/weight_version": min(versions), "rollout/staleness": version - min(versions)}
        batch.totals = metrics | batch.totals
        return batch

    @contextmanager
    def aside(self) -> Iterator[Engine]:
        self._wait()
        with self._host.turn(), ExitStack() as borrowed:
            borrowed.callback(self._host.restore, self._host.state())
            yield self._host.engine

    def state(self) -> dict[str, Any]:
        return self._state_before_ahead if self._ahead else self._sampler.state() | self._host.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._sampler.restore(state)
        self._host.restore(state)

    def _wait(self) -> None:
        while self._ahead and wait([self._ahead], timeout=1).not_done:
            if self._sampler.function:
                self._sampler.function.check_not_blocked()

    def _drop_ahead(self) -> None:
        """The interpreter aborts if it ends while a thread is in torch. A thread that hangs elsewhere is left."""
        if self._ahead and isinstance(engine := self._host.engine, EmbeddedEngine):
            engine.shutdown()
            wait([self._ahead], timeout=_SECONDS_TO_STOP)
