"""Run the user's own rollout function, on all the episodes of a step at once.

One event loop serves the whole run, so episodes can share a client or a semaphore. It runs in the caller's thread,
where a tool may use signals. An episode that raises or hangs has failed, and the others go on.
"""

import asyncio
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from megatron_rl import InputError, RolloutError, Sample, WorkerError
from megatron_rl.background import in_background
from megatron_rl.rollout import Episode
from megatron_rl.terminal import without_passwords
from megatron_rl.trainer.plugins import find

Failure = tuple[str, str]  # as a reward's: its kind, and what follows "it"
_INTERRUPT = signal.SIGVTALRM  # tools use SIGALRM, and schedulers SIGUSR1 and SIGUSR2
_SECONDS_TO_CLEAN_UP = 5


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a rollout function is given beside its `Episode`. Provisional.

    Attributes:
        label: The row's right answer as the file has it, or None if the file has no such column.
        row: All the row's columns.
    """

    label: Any
    row: Mapping[str, Any]
    tokenizer: Any


@dataclass(eq=False)
class _Call:
    """Attributes:
    idle: Seconds since the model's last turn, which was number `turns`.
    queued: An entry for each of its calls that waits for a thread.
    """

    where: str
    episode: Episode
    result: "asyncio.Future[list[Sample] | Failure]"
    idle: float = 0.0
    turns: int = 0
    overdue: bool = False
    queued: list[None] = field(default_factory=list)

    def end(self, result: list[Sample] | Failure) -> None:
        if not self.result.done():
            self.result.set_result(result)


class _Overdue(BaseException):
    """Raised inside a call that blocks the event loop. Like a cancellation, it passes `except Exception`."""


_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


class _ToolThreads(ThreadPoolExecutor):
    """For `asyncio.to_thread`, with as many calls at a time as Python's own executor, which is joined at exit.

    Args:
        patience: Seconds after which a call starts without a slot, since those that hold the slots may hang.
    """

    def __init__(self, patience: float | None) -> None:
        super().__init__()
        self._patience, self._slots = patience, threading.Semaphore(min(32, (os.cpu_count() or 1) + 4))

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        queued = call.queued if (call := _CALL.get()) else []

        def run() -> Any:
            queued.append(None)
            has_slot = self._slots.acquire(timeout=self._patience)
            queued.pop()
            try:
                return function(*args, **kwargs)
            finally:
                if has_slot:
                    self._slots.release()

        return in_background(run)


def _leaves(error: BaseException) -> list[BaseException]:
    """A `TaskGroup` wraps what its tasks raised."""
    return (
        [leaf for one in error.exceptions for leaf in _leaves(one)]
        if isinstance(error, BaseExceptionGroup)
        else [error]
    )


class RolloutFunction:
    """Args:
    timeout: Seconds that an episode may spend before, between or after the model's turns.
    """

    def __init__(self, name: str, timeout: float | None) -> None:
        self._name, self._function, self._timeout = name, find("rollout.function", name, {}), timeout
        if not inspect.iscoroutinefunction(self._function):
            raise InputError(f"rollout.function={name!r} must be an `async def` of an episode and a task.")
        self._file = getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
        self._owners: WeakKeyDictionary[asyncio.Task[Any], _Call | None] = WeakKeyDictionary()
        self._loop, self._in_use = asyncio.new_event_loop(), threading.Lock()
        self._loop.set_task_factory(self._new_task)
        self._blocker: _Call | None = None

    def run(self, jobs: Sequence[tuple[str, Episode, Task]]) -> list[list[Sample] | Failure]:
        """Each job starts with its row's place. A failure of the engine is no episode's, and is raised."""
        with self._in_use:
            # A new one, so that a thread that hung in an earlier step holds no slot.
            self._loop.set_default_executor(_ToolThreads(self._timeout))
            calls = [_Call(where, episode, self._loop.create_future()) for where, episode, _ in jobs]
            results = self._loop.create_task(self._run_all(calls, [task for *_, task in jobs]))
            with self._watching(calls):
                while not results.done():
                    with suppress(SystemExit):  # from a task that an episode started, which passes it to the episode
                        self._loop.run_until_complete(results)
            self._blocker = None
            return results.result()

    def check_not_blocked(self) -> None:
        """For the thread that waits for a rollout. A blocking call can be interrupted only in the main thread."""
        if self._blocker:
            raise InputError(
                f"{self._blocker.where}: {self._name} has blocked all episodes for over {self._timeout:g} s. "
                "Run blocking calls with asyncio.to_thread."
            )

    def close(self) -> None:
        if not self._in_use.acquire(blocking=False):  # a failed run does not wait for the rollout drawn ahead
            return
        if tasks := [task for task in asyncio.all_tasks(self._loop) if task.cancel()]:
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=_SECONDS_TO_CLEAN_UP))
        self._loop.close()

    async def _run_all(self, calls: list[_Call], tasks: list[Task]) -> list[list[Sample] | Failure]:
        running = [asyncio.create_task(self._play(*job)) for job in zip(calls, tasks, strict=True)]
        try:
            return await asyncio.gather(*(call.result for call in calls))
        finally:
            for one in running:
                one.cancel()

    async def _play(self, call: _Call, task: Task) -> None:
        _CALL.set(call)
        own = asyncio.current_task()
        assert own
        self._owners[own] = call
        call.result.add_done_callback(lambda _: own.cancel())
        try:
            returned = await self._function(call.episode, task)
        except (Exception, SystemExit, asyncio.CancelledError, BaseExceptionGroup, _Overdue) as error:
            fatal = [one for one in _leaves(error) if isinstance(one, RolloutError | WorkerError)]
            if fatal and not call.result.done():
                call.result.set_exception(fatal[0])
            call.end(self._too_slow() if call.overdue else ("error", self._describe(_leaves(error)[0])))
            return
        samples = [returned] if isinstance(returned, Sample) else returned
        if call.overdue:
            call.end(self._too_slow())
        elif isinstance(samples, list) and samples and all(isinstance(one, Sample) for one in samples):
            call.end(samples)
        else:
            call.end(("error", f"returned {returned!r:.80}, not episode.sample() or a list of samples."))

    def _describe(self, error: BaseException) -> str:
        """Name the deepest line in the function's own file."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == self._file] or frames
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        return f"raised {type(error).__name__}{place}: {without_passwords(str(error)):.1000}"

    def _too_slow(self) -> Failure:
        return "timeout", f"went over {self._timeout:g} s without a turn of the model. See rollout.episode_timeout."

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = _CALL.get()
        return task

    def _running(self) -> tuple[bool, _Call | None]:
        """Whether the loop is inside a task, and the episode that started the task."""
        task = asyncio.current_task(self._loop)
        return (False, None) if task is None else (True, self._owners.get(task))

    @contextmanager
    def _watching(self, calls: list[_Call]) -> Iterator[None]:
        with ExitStack() as cleanup:
            if self._timeout is not None:
                tick = min(self._timeout / 10, 1)
                if can_interrupt := threading.current_thread() is threading.main_thread():
                    earlier = signal.signal(_INTERRUPT, self._on_interrupt)
                    # The default action would end the process, if a last signal were still on its way.
                    cleanup.callback(signal.signal, _INTERRUPT, earlier if callable(earlier) else lambda *_: None)
                    # A regular expression holds the interpreter's lock. Running the handler lets the watcher have it.
                    signal.setitimer(signal.ITIMER_VIRTUAL, tick, tick)
                    cleanup.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
                over = threading.Event()
                watcher = threading.Thread(target=self._watch, args=(calls, over, tick, can_interrupt), daemon=True)
                watcher.start()
                cleanup.callback(watcher.join)
                cleanup.callback(over.set)
            yield

    def _watch(self, calls: list[_Call], over: threading.Event, tick: float, can_interrupt: bool) -> None:
        """An episode's clock stops during its turns, while it waits for a thread, and while another holds the loop."""
        assert self._timeout is not None
        while not over.wait(tick):
            is_held, holder = self._running()
            for call in calls:
                if call.episode.is_generating or call.turns != len(call.episode.turns):
                    call.idle, call.turns = 0.0, len(call.episode.turns)
                elif (holder is call or not is_held) and not call.queued and not call.result.done():
                    call.idle += tick
                if call.idle > self._timeout and not call.overdue:
                    call.overdue = True
                    self._loop.call_soon_threadsafe(call.end, self._too_slow())
            if holder and holder.overdue and can_interrupt:
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            self._blocker = holder if holder and holder.idle > 2 * self._timeout else None

    def _on_interrupt(self, *details: object) -> None:
        if (holder := self._running()[1]) and holder.overdue:
            raise _Overdue
