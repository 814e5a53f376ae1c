"""The event loop of an async reward. Grading processes load this file by its path, so it imports nothing of ours.

The loop knows whose code it is running, so the time for which one attempt blocks it counts against no other.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
_MAX_THREADS = 100_000  # they start on demand, and no attempt is to wait for one that another has left hanging


@dataclass
class _Call:
    number: int
    held: float = 0.0  # the seconds for which its code has had the loop


_CALL: ContextVar[_Call] = ContextVar("call")  # the tasks that a reward starts inherit it


class RewardLoop(asyncio.SelectorEventLoop):
    """Args:
    report: Called before and after each callback, with the number of the attempt that has the loop, or 0.
    """

    def __init__(self, report: Callable[[int], None] = lambda number: None) -> None:
        super().__init__()
        self._report, self._held = report, 0.0
        self.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        return super().call_soon(self._timed, callback, args, context=context)

    def _timed(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        call, started = _CALL.get(_Call(0)), time.monotonic()
        self._report(call.number)
        try:
            with suppress(SystemExit, KeyboardInterrupt):  # a task keeps these for its waiter, but also raises them
                callback(*args)
        finally:
            self._report(0)
            seconds = time.monotonic() - started
            self._held, call.held = self._held + seconds, call.held + seconds

    async def within(self, timeout: float, number: int, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return its result, or cancel it and raise `TimeoutError`. This does not wait for it to heed that."""
        _CALL.set(call := _Call(number))
        task, started = self.create_task(coroutine), time.monotonic() - self._held
        while not task.done():
            if (left := timeout - (time.monotonic() - self._held - started + call.held)) <= 0:
                task.cancel()
                raise TimeoutError
            await asyncio.wait([task], timeout=min(left, timeout / 4))  # each wake shows that the loop is not blocked
        return task.result()
