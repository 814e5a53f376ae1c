"""Score batches of responses with any reward, under a deadline.

A reward that raises, hangs or returns no number has failed. A failure never becomes a score: the response gets None
and is counted, and too many in one batch are an error.
"""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Self

from megatron_rl.errors import InputError
from megatron_rl.trainer.plugins import find
from megatron_rl.trainer.reward_process import RewardProcess
from megatron_rl.trainer.reward_script import Outcome, call, checked
from megatron_rl.trainer.rewards import REWARDS, Attempt, RewardConfig

_METRICS = {"error": "reward/errors", "timeout": "reward/timeouts", "not_a_number": "reward/not_numbers"}


@dataclass(frozen=True)
class Grades:
    """Attributes:
    rewards: One for each attempt, in order. None where the reward failed; such a response is not to be trained on.
    metrics: How many failed, by kind.
    warning: The number of failures and the first of them, if there are any.
    """

    rewards: list[float | None]
    metrics: dict[str, float]
    warning: str | None


class Grader:
    """Use it as a context manager. `grade` may be called from any thread, and from several at once.

    Attributes:
        name: The reward's, with `auto` resolved. With `none`, there is nothing to call `grade` for.
    """

    def __init__(self, config: RewardConfig, *, has_labels: bool) -> None:
        self._config = config
        self.name = config.name if config.name != "auto" else "last_number" if has_labels else "none"
        if REWARDS.get(self.name) and not has_labels:
            raise InputError(f"reward.name={self.name!r} needs labels, but the rows have none. Set data.label_key.")
        # The user's module may load a model, so only the processes that call it import it.
        here = config.deadline is None or ":" not in self.name or self.name.startswith("__main__:")
        self._function = find("reward.name", self.name, REWARDS) if here else None
        self._processes: list[RewardProcess] = []
        self._idle: SimpleQueue[RewardProcess] = SimpleQueue()
        self._threads = ThreadPoolExecutor(config.workers, thread_name_prefix="grader")
        if config.deadline is None or self.name == "none":
            return
        if self.name.startswith("__main__:"):
            raise InputError(
                f"No other process can import {self.name}. Move it to a module, or set reward.timeout=null."
            )
        try:
            self._processes.extend(RewardProcess(self.name, config.deadline) for _ in range(config.workers))
            for process in self._processes:
                process.wait_until_ready()
                self._idle.put(process)
        except BaseException:
            self.close()
            raise

    def grade(self, attempts: Sequence[Attempt], places: Sequence[str] | None = None) -> Grades:
        """`places` has each attempt's `Row.where`, for messages."""
        assert self.name != "none"
        rewards: list[float | None] = [None] * len(attempts)
        metrics, failed, warning, first = dict.fromkeys(_METRICS.values(), 0.0), 0, None, None
        with closing(self._outcomes(attempts)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, float):
                    rewards[index] = outcome
                    continue
                failed += 1
                metrics[_METRICS[outcome[0]]] += 1
                first = first or f"{places[index] if places else f'attempts[{index}]'}: it {outcome[1]}"
                warning = f"The reward {self.name} failed on {failed} of {len(attempts)} responses"
                if failed / len(attempts) > (limit := self._config.tolerance):
                    raise InputError(f"{warning} so far, over reward.max_failed_fraction={limit:g}. First at {first}")
        return Grades(rewards, metrics, warning and f"{warning}, which are left out. First at {first}")

    def _outcomes(self, attempts: Sequence[Attempt]) -> Generator[tuple[int, Outcome], None, None]:
        if not self._processes:
            assert self._function is not None
            for index, attempt in enumerate(attempts):  # where none may fail, an exception reaches the caller as it is
                yield (
                    index,
                    call(self._function, attempt) if self._config.tolerance else checked(self._function(attempt)),
                )
            return
        futures = {self._threads.submit(self._call, attempt): index for index, attempt in enumerate(attempts)}
        try:
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        finally:
            for future in futures:
                future.cancel()

    def _call(self, attempt: Attempt) -> Outcome:
        process = self._idle.get()
        try:
            return process.call(attempt)
        finally:
            self._idle.put(process)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.interrupt()
        self._threads.shutdown()
        for process in self._processes:
            process.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
