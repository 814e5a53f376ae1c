"""Score attempts with any reward, under a deadline. A reward that raises, exits, hangs or gives no number fails."""

import asyncio
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import Future, as_completed
from functools import cache
from queue import SimpleQueue
from typing import Any, Self

import cloudpickle

from megatron_rl.background import in_background
from megatron_rl.errors import InputError
from megatron_rl.trainer.plugins import find
from megatron_rl.trainer.reward_loop import RewardLoop
from megatron_rl.trainer.reward_process import RewardProcess
from megatron_rl.trainer.reward_queue import Feeder, Job
from megatron_rl.trainer.reward_script import Outcome, call, call_async, is_async, raised
from megatron_rl.trainer.rewards import REWARDS, Attempt, RewardConfig


@cache
def _driver_loop() -> RewardLoop:
    """It lasts as long as the reward's module, whose clients serve every evaluation set and outlive a restart."""
    loop = RewardLoop()
    in_background(loop.run_forever)
    return loop


class Grader:
    """Use it as a context manager. `grade` and `submit` may be called from any thread, and from several at once.

    Attributes:
        name: The reward's, with `auto` resolved.
    """

    def __init__(self, config: RewardConfig, *, has_labels: bool) -> None:
        self.name = config.name if config.name != "auto" else "math" if has_labels else "none"
        if REWARDS.get(self.name) and not has_labels:
            raise InputError(f"reward.name={self.name!r} needs labels, but the rows have none. Set data.label_key.")
        # The user's module may load a model, so only the processes that call it import it.
        here = config.deadline is None or ":" not in self.name or self.name.startswith("__main__:")
        self._function: Any = find("reward.name", self.name, REWARDS) if here else None
        if here and self.name != "none" and not callable(self._function):
            raise InputError(f"reward.name={self.name!r} is not a function.")
        self._processes: list[RewardProcess] = []
        self._feeders: list[Feeder] = []
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._in_driver, self._is_closed = threading.Lock(), False
        try:
            self._start(config)
        except BaseException:
            self.close()
            raise

    def _start(self, config: RewardConfig) -> None:
        if config.deadline is not None and self.name != "none":
            pickled = self._pickle() if self.name.startswith("__main__:") else None
            self._processes.extend(RewardProcess(self.name, config.deadline, pickled) for _ in range(config.workers))
        for process in self._processes:
            process.wait_until_ready()
            self._feeders.append(Feeder(process, self._jobs))
        self._is_async = self._processes[0].is_async if self._processes else is_async(self._function)
        if not self._is_async and config.concurrency != "auto" and ":" in self.name:
            raise InputError(
                f"reward.concurrency has no effect, since {self.name} is no `async def`. Set it to auto, and raise "
                "reward.workers."
            )
        self._at_once = config.at_once if self._is_async else 1
        if not self._processes and self._is_async:
            self._loop, self._slots = _driver_loop(), asyncio.Semaphore(self._at_once)
        elif not self._processes and self.name != "none":
            in_background(self._call_all)

    def _pickle(self) -> bytes:
        try:
            return cloudpickle.dumps(self._function)
        except Exception as error:  # whatever the function's globals raise
            raise InputError(
                f"reward.name={self.name!r} cannot be sent to another process ({error}). Move it to a module, or set "
                "reward.timeout=null."
            ) from error

    def grade(self, attempts: Iterable[Attempt]) -> Generator[tuple[int, Outcome], None, None]:
        """Yield each attempt's index and outcome as it ends. A plain function with no deadline runs in this thread."""
        if not (self._processes or self._is_async):
            yield from enumerate(map(self._call, attempts))
            return
        futures: dict[Future[Outcome], int] = {}
        try:
            futures.update((self.submit(attempt), index) for index, attempt in enumerate(attempts))
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        finally:
            for future in futures:
                future.cancel()

    def submit(self, attempt: Attempt) -> "Future[Outcome]":
        if self._is_async and not self._processes:
            return asyncio.run_coroutine_threadsafe(self._await(attempt), self._loop)
        self._jobs.put(job := Job(attempt, self._at_once))
        return job.future

    async def _await(self, attempt: Attempt) -> Outcome:
        async with self._slots:
            return await call_async(self._function, attempt)

    def _call(self, attempt: Attempt) -> Outcome:
        with self._in_driver:  # a user's function need not be safe for threads
            return call(self._function, attempt)

    def _call_all(self) -> None:
        while (job := self._jobs.get()) and not self._is_closed:
            if job.begin():
                try:
                    job.future.set_result(self._call(job.attempt))
                except KeyboardInterrupt as error:  # no signal comes to this thread, so the reward raised it
                    job.future.set_result(raised(error))

    def close(self) -> None:
        self._is_closed = True
        for feeder in self._feeders:
            feeder.stop()
        for _ in range(len(self._feeders) or 1):
            self._jobs.put(None)
        for feeder in self._feeders:
            feeder.join()
        for process in self._processes:
            process.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
