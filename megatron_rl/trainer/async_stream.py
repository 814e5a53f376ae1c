"""Asynchronous rollouts: groups are generated and graded on the run's event loop, whatever the trainer is doing.

A step takes the first groups that are ready, as far as the `Schedule` allows, and the others carry over.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.progress import counting, doing
from megatron_rl.trainer.batch import Batch, Response
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.event_loop import EventLoop
from megatron_rl.trainer.rollouts import EngineHost
from megatron_rl.trainer.sampler import Engine, Sampler
from megatron_rl.trainer.schedule import Schedule
from megatron_rl.trainer.stream import StepStream, staleness_metrics


@dataclass
class _Group:
    """Attributes:
    rounds: The responses to its first prompt, and to each that took the place of a uniform one.
    seconds: Its share of each clock, by the metric's name.
    """

    rounds: list[list[Response]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)


class _SharedClock:
    """Divides each second among the groups that are at one stage, so that their shares add up to its busy time."""

    def __init__(self, name: str) -> None:
        self.name, self._groups, self._share, self._read_at = name, 0, 0.0, 0.0

    @contextmanager
    def timing(self, group: _Group) -> Iterator[None]:
        before = self._advance(1)
        try:
            yield
        finally:
            group.seconds[self.name] = group.seconds.get(self.name, 0.0) + self._advance(-1) - before

    def _advance(self, change: int) -> float:
        now = time.perf_counter()
        self._share += (now - self._read_at) / self._groups if self._groups else 0.0
        self._groups, self._read_at = self._groups + change, now
        return self._share


class AsyncStream(StepStream):
    """Close it before the engine and the grader stop."""

    def __init__(self, config: RunConfig, sampler: Sampler, host: EngineHost, events: EventLoop) -> None:
        super().__init__(sampler, host)
        rollout, staleness = config.rollout, min(config.rollout.max_staleness, config.steps - 1)
        self._max_resamples, self._events = rollout.max_resamples, events
        self._schedule, self._scheduling = Schedule(rollout.prompts_per_step, staleness), threading.Lock()
        # Failures that take equally long arrive together, so the steps whose groups run together share the limit.
        self._failures = deque([0] * staleness, maxlen=staleness)
        self._generating, self._grading = _SharedClock("time/generate"), _SharedClock("time/reward")
        self._running: dict[int, Future[_Group]] = {}
        self._ready: dict[int, _Group] = {}
        self._newest: asyncio.Task[Any] | None = None
        self._version = 0  # no token that is drawn from now on is older

    def take(self, *, version: int, steps_left: int) -> Batch:
        self._collect()
        with self._host.turn() as metrics:
            self._version, started = version, time.perf_counter()
            self._collect()
            with self._scheduling:
                numbers = self._schedule.begin_step(steps_left, len(self._ready))
            for number in numbers:
                self._running[number] = self._events.start(self._draw(number))
            with (
                doing("Waiting for rollouts"),
                counting("groups ready", lambda: len(self._ready)),
                counting("running", lambda: len(self._running)),
            ):
                while (taken := self._try_to_take()) is None:
                    self._events.wait_for_one(self._running.values())
            waited = time.perf_counter() - started
        batch = self._batch([self._ready.pop(number) for number in taken])
        self._sampler.prompts.release(taken)
        left = {"rollout/ready_groups": len(self._ready), "rollout/running_groups": len(self._running)}
        batch.totals = metrics | staleness_metrics(batch, version) | left | {"time/wait": waited} | batch.totals
        return batch

    @contextmanager
    def aside(self) -> Iterator[Engine]:
        self._collect()
        with super().aside() as engine:
            yield engine

    def close(self) -> None:
        for future in self._running.values():
            future.cancel()

    def _collect(self) -> None:
        """Raise the error of any group that has one, even if no step needs that group yet."""
        for number in [number for number, future in self._running.items() if future.done()]:
            self._ready[number] = self._running.pop(number).result()

    def _try_to_take(self) -> list[int] | None:
        self._collect()
        with self._scheduling:
            return self._schedule.take(self._ready.keys())

    async def _draw(self, number: int) -> _Group:
        group, before, self._newest = _Group(), self._newest, asyncio.current_task()
        while True:
            version = self._version
            with self._generating.timing(group):
                responses = await self._sampler.sample_group(self._host.engine, number)
            with self._grading.timing(group):
                await self._sampler.grading.grade_group(responses)
            if before and responses[0].is_ready_made:  # or the first steps would train on nothing else
                await asyncio.wait([before])
            group.rounds.append([_dated(response, version) for response in responses])
            if len(group.rounds) > self._max_resamples or not Batch(responses, {}, []).uniform_groups():
                return group
            with self._scheduling:
                self._schedule.restart(number)

    def _batch(self, groups: list[_Group]) -> Batch:
        drawn = [response for group in groups for responses in group.rounds for response in responses]
        failures, warnings = self._sampler.grading.account(drawn, earlier=self._failures)
        self._failures.append(sum(response.failure is not None for response in drawn))
        clocks = (self._generating.name, self._grading.name)
        totals = {name: sum(group.seconds[name] for group in groups) for name in clocks} | failures
        totals["tokens/generated"] = sum(response.generated_tokens for response in drawn)
        batch = Batch([response for group in groups for response in group.rounds[0]], totals, warnings)
        for at in range(1, max(len(group.rounds) for group in groups)):
            others = [response for group in groups if at < len(group.rounds) for response in group.rounds[at]]
            batch.replace(sorted({response.group for response in others}), Batch(others, {}, []))
        return batch


def _dated(response: Response, version: int) -> Response:
    """A rollout function may leave a sample's version out. The sample is then as old as its group."""
    response.samples = [
        one.replace(weight_version=version) if one.weight_version is None and one.rollout_logprobs is not None else one
        for one in response.samples
    ]
    return response
