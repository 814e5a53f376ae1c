"""Threads that a run does not wait for when it ends, since what they call may hang."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(function: Callable[[], T]) -> "Future[T]":
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class BackgroundExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread`, with as many calls at a time as Python's own executor, which is joined at exit."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = threading.Semaphore(min(32, (os.cpu_count() or 1) + 4))

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        def call() -> T:
            with self._slots:
                return function(*args, **kwargs)

        return in_background(call)
