"""The one event loop of a run, on which all its episodes run, so that they can share a client or a semaphore."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from megatron_rl import InputError
from megatron_rl.background import in_background

T = TypeVar("T")
_SECONDS_TO_CLEAN_UP = 5


class _Threads(ThreadPoolExecutor):
    """Gives each call of `asyncio.to_thread` a thread of its own, since a whole agent may run in one.

    Python's own executor runs at most 32 calls at a time, and is joined at exit even if one of them hangs.
    """

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        return in_background(partial(function, *args, **kwargs))


class EventLoop:
    """Args:
        has_thread: Run all the time, in a thread of its own. Otherwise the loop runs only within `run`, in the caller's
            thread, where a tool may use signals and a blocking call can be interrupted.

    Attributes:
        blocked: While a blocking call has held the loop for too long, the message that ends a wait for it.
    """

    def __init__(self, *, has_thread: bool) -> None:
        self.loop, self.has_thread = asyncio.new_event_loop(), has_thread
        self.loop.set_default_executor(_Threads())
        self.blocked: str | None = None
        self._closing = self.loop.create_future()
        self._thread = in_background(self._serve) if has_thread else None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if not self.has_thread:
            return self._drive(self.loop.create_task(coroutine))
        future = self.start(coroutine)
        try:
            self.wait_for_one([future])
            return future.result()
        finally:
            future.cancel()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def wait_for_one(self, futures: Collection["Future[Any]"]) -> None:
        """Return once one of the futures that `start` gave is done. Raise if the loop cannot get there."""
        assert self._thread
        while not wait([self._thread, *futures], timeout=1, return_when=FIRST_COMPLETED).done:
            if message := self.blocked:
                raise InputError(message)
        if self._thread.done():  # a task raised KeyboardInterrupt
            self._thread.result()

    def close(self) -> None:
        """Cancel what still runs, and give it a few seconds to clean up. A thread that is blocked is left."""
        if self._thread is None:
            self._finish()
        elif not self._thread.done():
            self.loop.call_soon_threadsafe(self._closing.set_result, None)
            wait([self._thread], timeout=0 if self.blocked else _SECONDS_TO_CLEAN_UP + 1)

    def _serve(self) -> None:
        self._drive(self._closing)
        self._finish()

    def _drive(self, future: "asyncio.Future[T]") -> T:
        while not future.done():
            with suppress(SystemExit):  # from a task that an episode started, which passes it to the episode
                self.loop.run_until_complete(future)
        return future.result()

    def _finish(self) -> None:
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                if not (self.has_thread and task.cancelling()):  # it is cleaning up, which this would cut short
                    task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=_SECONDS_TO_CLEAN_UP))
        self.loop.close()
