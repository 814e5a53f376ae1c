"""Score attempts with any reward, under a deadline. A reward that raises, exits, hangs or gives no number fails."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from typing import Self

import cloudpickle

from megatron_rl.errors import InputError
from megatron_rl.trainer.plugins import find
from megatron_rl.trainer.reward_process import RewardProcess
from megatron_rl.trainer.reward_script import Outcome, call
from megatron_rl.trainer.rewards import REWARDS, Attempt, RewardConfig


class Grader:
    """Use it as a context manager. `grade` may be called from any thread, and from several at once.

    Attributes:
        name: The reward's, with `auto` resolved.
    """

    def __init__(self, config: RewardConfig, *, has_labels: bool) -> None:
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

    def grade(self, attempts: Sequence[Attempt]) -> Generator[tuple[int, Outcome], None, None]:
        """Yield each attempt's index and outcome as it ends. With no deadline, the reward runs in this thread."""
        if not self._processes:
            yield from enumerate(map(self._call, attempts))
            return
        futures = {self.submit(attempt): index for index, attempt in enumerate(attempts)}
        try:
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        finally:
            for future in futures:
                future.cancel()

    def submit(self, attempt: Attempt) -> "Future[Outcome]":
        return self._threads.submit(self._call, attempt)

    def _call(self, attempt: Attempt) -> Outcome:
        if not self._processes:
            assert self._function is not None
            return call(self._function, attempt)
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
