"""Threads that a run does not wait for when it ends, since what they call may hang."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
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
    """For `asyncio.to_thread`, with as many calls at a time as Python's own executor, which is joined at exit.

    Args:
        patience: Seconds after which a call starts without a slot, since those that hold the slots may hang.
        queued: Called where a call is submitted. Its result is entered while that call waits for a slot.
    """

    def __init__(self, patience: float | None, queued: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._patience, self._queued = patience, queued
        self._slots = threading.Semaphore(min(32, (os.cpu_count() or 1) + 4))

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        queued = self._queued()

        def call() -> T:
            with queued:
                has_slot = self._slots.acquire(timeout=self._patience)
            try:
                return function(*args, **kwargs)
            finally:
                if has_slot:
                    self._slots.release()

        return in_background(call)
