"""Score batches of responses with any reward, under a deadline.

A reward that raises, exits, hangs or returns no number has failed. A failure never becomes a score: the attempt gets
None and is counted, and too many in one batch are an error. A failed episode is counted and limited with them.
"""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Self

import cloudpickle

from megatron_rl.errors import InputError
from megatron_rl.trainer.plugins import find
from megatron_rl.trainer.reward_process import RewardProcess
from megatron_rl.trainer.reward_script import Outcome, call, checked
from megatron_rl.trainer.rewards import REWARDS, Attempt, RewardConfig

_METRICS = {"error": "reward/errors", "timeout": "reward/timeouts", "not_a_number": "reward/not_numbers"}


@dataclass(frozen=True)
class Grades:
    """Attributes:
    rewards: One for each attempt, in order. None where it failed; such an attempt is not to be trained on.
    metrics: How many failed, by kind.
    warning: The number of failures and the first of them, if there are any.
    """

    rewards: list[float | None]
    metrics: dict[str, float]
    warning: str | None


class Grader:
    """Use it as a context manager. `grade` may be called from any thread, and from several at once.

    Attributes:
        name: The reward's, with `auto` resolved. With `none`, `grade` takes only outcomes that are known.
    """

    def __init__(self, config: RewardConfig, *, has_labels: bool) -> None:
        self._config = config
        self.name = config.name if config.name != "auto" else "math" if has_labels else "none"
        if REWARDS.get(self.name) and not has_labels:
            raise InputError(f"reward.name={self.name!r} needs labels, but the rows have none. Set data.label_key.")
        # The user's module may load a model, so only the processes that call it import it.
        here = config.deadline is None or ":" not in self.name or self.name.startswith("__main__:")
        self._function = find("reward.name", self.name, REWARDS) if here else None
        if here and self.name != "none" and not callable(self._function):
            raise InputError(f"reward.name={self.name!r} is not a function.")
        self._processes: list[RewardProcess] = []
        self._idle: SimpleQueue[RewardProcess] = SimpleQueue()
        self._threads = ThreadPoolExecutor(config.workers, thread_name_prefix="grader")
        if config.deadline is None or self.name == "none":
            return
        pickled = self._pickle() if self.name.startswith("__main__:") else None
        try:
            self._processes.extend(RewardProcess(self.name, config.deadline, pickled) for _ in range(config.workers))
            for process in self._processes:
                process.wait_until_ready()
                self._idle.put(process)
        except BaseException:
            self.close()
            raise

    def _pickle(self) -> bytes:
        try:
            return cloudpickle.dumps(self._function)
        except Exception as error:  # whatever the function's globals raise
            raise InputError(
                f"reward.name={self.name!r} cannot be sent to another process ({error}). Move it to a module, or set "
                "reward.timeout=null."
            ) from error

    def grade(self, items: Sequence[Attempt | Outcome], places: Sequence[str] | None = None) -> Grades:
        """Args:
        items: Attempts to grade, and episodes' outcomes that are already known: a reward, or a failure.
        places: Each item's `Row.where`, for messages.
        """
        rewards: list[float | None] = [None] * len(items)
        metrics, failed, warning, first = dict.fromkeys(_METRICS.values(), 0.0), 0, None, None
        culprits: set[str] = set()
        with closing(self._outcomes(items)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, float):
                    rewards[index] = outcome
                    continue
                failed += 1
                metrics[_METRICS[outcome[0]]] += 1
                culprits.add(f"reward {self.name}" if isinstance(items[index], Attempt) else "rollout function")
                first = first or f"{places[index] if places else f'attempts[{index}]'}: it {outcome[1]}"
                warning = f"The {' or the '.join(sorted(culprits))} failed on {failed} of {len(items)} attempts"
                if failed / len(items) > (limit := self._config.tolerance):
                    raise InputError(f"{warning} so far, over reward.max_failed_fraction={limit:g}. First at {first}")
        return Grades(rewards, metrics, warning and f"{warning}, which are not trained on. First at {first}")

    def _outcomes(self, items: Sequence[Attempt | Outcome]) -> Generator[tuple[int, Outcome], None, None]:
        attempts = {}
        for index, item in enumerate(items):
            if isinstance(item, Attempt):
                attempts[index] = item
            else:
                yield index, item if isinstance(item, tuple) else checked(item)
        if not self._processes:
            for index, attempt in attempts.items():
                assert self._function is not None
                yield index, call(self._function, attempt)
            return
        futures = {self._threads.submit(self._call, attempt): index for index, attempt in attempts.items()}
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
