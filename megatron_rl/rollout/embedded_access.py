"""Share one model among threads that generate and a thread that updates its weights.

Threads take turns with the model in the order in which they ask, a token at a time. An update that is waiting holds
back new requests, so they cannot starve it.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron_rl.errors import RolloutError
from megatron_rl.weights import sender


class ModelAccess:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._requests: list[int] = []  # threads, as in the next three
        self._queue: deque[int] = deque()
        self._user: int | None = None
        self._updater: int | None = None
        self._paused_until = 0.0
        self._is_closed = False

    @contextmanager
    def request(self) -> Iterator[None]:
        """For the length of a generation."""
        thread = threading.get_ident()
        with self._changed:
            self._wait_for(lambda: self._updater in (None, thread))
            self._requests.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._requests.remove(thread)
                self._changed.notify_all()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For one use of the model, inside a request. The thread that updates may generate, to check its update."""
        thread = threading.get_ident()
        with self._changed:
            self._queue.append(thread)
            try:
                self._wait_for(lambda: self._updater == thread or (self._is_free() and self._queue[0] == thread))
                self._user = thread
            finally:
                self._queue.remove(thread)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._user = None
                self._changed.notify_all()

    @contextmanager
    def update(self, interrupt: bool, is_mixed: Callable[[], bool]) -> Iterator[None]:
        """Wait for the requests, or with `interrupt` only for the current token. It may be nested.

        Args:
            is_mixed: Whether the weights are unusable. If an interruption leaves them so, requests wait for a retry.
        """
        thread = threading.get_ident()
        if self._updater == thread:
            yield
            return
        with self._changed:
            self._changed.wait_for(lambda: self._updater is None)
            self._updater = thread
        try:
            with self._changed:
                if not interrupt and time.monotonic() >= self._paused_until:
                    self._changed.wait_for(lambda: not self._requests)
                self._paused_until = math.inf
                self._changed.wait_for(lambda: self._user is None)
            yield
        finally:
            with self._changed:
                self._updater = None
                self._paused_until = time.monotonic() + sender.RETRY_SECONDS if interrupt and is_mixed() else 0.0
                self._changed.notify_all()

    def close(self) -> None:
        """End every request at its next token, and wait for those of other threads."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            if threading.get_ident() not in self._requests:  # else a signal's handler has called, and may have the turn
                self._changed.wait_for(lambda: not self._requests)

    def _is_free(self) -> bool:
        return self._user is None and time.monotonic() >= self._paused_until

    def _wait_for(self, is_ready: Callable[[], bool]) -> None:
        while not (self._is_closed or is_ready()):
            self._changed.wait(timeout=1)  # nobody announces that a retry is overdue
        if self._is_closed:
            raise RolloutError("The engine has been shut down.")
