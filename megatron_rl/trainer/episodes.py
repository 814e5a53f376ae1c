"""Run the user's own rollout function, on many episodes at once.

An episode that raises or hangs has failed, and the others go on.
"""

import asyncio
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from megatron_rl import InputError, RolloutError, Sample, WorkerError
from megatron_rl.progress import counting
from megatron_rl.rollout import Episode
from megatron_rl.terminal import without_passwords
from megatron_rl.trainer.event_loop import EventLoop
from megatron_rl.trainer.plugins import find
from megatron_rl.trainer.reward_script import Failure

_INTERRUPT = signal.SIGVTALRM  # tools use SIGALRM, and schedulers SIGUSR1 and SIGUSR2


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a rollout function is given beside its `Episode`. Provisional.

    Attributes:
        label: The row's right answer as the file has it, or None if the file has no such column.
        row: All the row's columns.
        messages: The row's prompt as chat messages, with `data.system_prompt`, for an agent. The episode's own copy.
        tools: The row's tool schemas, if it has any.
    """

    label: Any
    row: Mapping[str, Any]
    tokenizer: Any
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)


Job = tuple[str, Episode, Task]  # starts with its row's place


@dataclass(eq=False)
class _Call:
    """Attributes:
    idle: Seconds since the model's last turn, which was number `turns`.
    """

    where: str
    episode: Episode
    result: "asyncio.Future[list[Sample] | Failure]"
    idle: float = 0.0
    turns: int = 0
    overdue: bool = False

    def end(self, result: list[Sample] | Failure) -> None:
        if not self.result.done():
            self.result.set_result(result)


class _Overdue(BaseException):
    """Raised inside a call that blocks the event loop. Like a cancellation, it passes `except Exception`."""


_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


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

    def __init__(self, name: str, timeout: float | None, events: EventLoop) -> None:
        self._name, self._function, self._timeout = name, find("rollout.function", name, {}), timeout
        if not inspect.iscoroutinefunction(self._function):
            raise InputError(f"rollout.function={name!r} must be an `async def` of an episode and a task.")
        self._file = getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
        self._owners: WeakKeyDictionary[asyncio.Task[Any], _Call | None] = WeakKeyDictionary()
        self._events, self._loop = events, events.loop
        self._loop.set_task_factory(self._new_task)
        self._calls: set[_Call] = set()
        self._cleanup = ExitStack()
        if events.has_thread:
            self._cleanup.enter_context(self._watching())

    def run(self, jobs: Sequence[Job]) -> list[list[Sample] | Failure]:
        """`play`, for a caller outside the event loop."""
        episodes = {id(episode) for _, episode, _ in jobs}  # others may be running too

        def ended() -> int:
            return sum(call.result.done() for call in self._calls.copy() if id(call.episode) in episodes)

        with nullcontext() if self._events.has_thread else self._watching(), counting("episodes", ended, len(jobs)):
            return self._events.run(self.play(jobs))

    async def play(self, jobs: Sequence[Job]) -> list[list[Sample] | Failure]:
        """A failure of the engine is no episode's, and is raised."""
        calls = [_Call(where, episode, self._loop.create_future()) for where, episode, _ in jobs]
        running = [asyncio.create_task(self._play(call, task)) for call, (*_, task) in zip(calls, jobs, strict=True)]
        self._calls.update(calls)
        try:
            return await asyncio.gather(*(call.result for call in calls))
        finally:
            self._calls.difference_update(calls)
            for call, one in zip(calls, running, strict=True):
                if not call.result.cancelled():  # if so, it is cleaning up
                    one.cancel()

    def close(self) -> None:
        self._cleanup.close()

    async def _play(self, call: _Call, task: Task) -> None:
        _CALL.set(call)
        own = asyncio.current_task()
        assert own
        self._owners[own] = call
        call.result.add_done_callback(lambda _: own.cancelling() or own.cancel())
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
    def _watching(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            if self._timeout is not None:
                tick = min(self._timeout / 10, 1)
                is_main = threading.current_thread() is threading.main_thread()
                if can_interrupt := is_main and not self._events.has_thread:
                    earlier = signal.signal(_INTERRUPT, self._on_interrupt)
                    # The default action would end the process, if a last signal were still on its way.
                    cleanup.callback(signal.signal, _INTERRUPT, earlier if callable(earlier) else lambda *_: None)
                    # A regular expression holds the interpreter's lock. Running the handler lets the watcher have it.
                    signal.setitimer(signal.ITIMER_VIRTUAL, tick, tick)
                    cleanup.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
                over = threading.Event()
                watcher = threading.Thread(target=self._watch, args=(over, tick, can_interrupt), daemon=True)
                watcher.start()
                cleanup.callback(watcher.join)
                cleanup.callback(over.set)
            yield

    def _watch(self, over: threading.Event, tick: float, can_interrupt: bool) -> None:
        """An episode's clock stops during its turns, and while another holds the loop."""
        assert self._timeout is not None
        holder, held = None, 0.0
        while not over.wait(tick):
            earlier, (is_held, holder) = holder, self._running()
            held = held + tick if holder is earlier else 0.0
            for call in self._calls.copy():
                if call.episode.is_generating or call.turns != len(call.episode.turns):
                    call.idle, call.turns = 0.0, len(call.episode.turns)
                elif (holder is call or not is_held) and not call.result.done():
                    call.idle += tick
                if call.idle > self._timeout and not call.overdue:
                    call.overdue = True
                    self._loop.call_soon_threadsafe(call.end, self._too_slow())
            if holder and holder.overdue and can_interrupt:
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            self._events.blocked = self._blames(holder) if holder and held > 2 * self._timeout else None

    def _blames(self, holder: _Call) -> str:
        return (
            f"{holder.where}: {self._name} has blocked all episodes for over {self._timeout:g} s. "
            "Run blocking calls with asyncio.to_thread."
        )

    def _on_interrupt(self, *details: object) -> None:
        if (holder := self._running()[1]) and holder.overdue:
            raise _Overdue
