"""What this process is doing, and how far it is.

`doing` and `counting` only leave a note for the length of a block. A `Display` reads the notes in a thread, so the
work never waits for it, and without one nothing is printed or even counted.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, TypeVar

from megatron_rl.terminal import printable, without_passwords

# In a log, a phase gets its first line after the least pause. The pauses then double, up to the longest.
_LEAST_PAUSE, _LONGEST_PAUSE = 30.0, 300.0
_TERMINAL_DELAY, _TICK = 1.0, 0.25
_ERASE = "\r\x1b[K"

T = TypeVar("T")


class _Phase(NamedTuple):
    what: str
    started: float


_PHASES: list[_Phase] = []
_COUNTS: list[Callable[[], str]] = []
_DETAILS: list[Callable[[], str]] = []


@contextmanager
def _noted(notes: list[T], note: T) -> Iterator[None]:
    notes.append(note)
    try:
        yield
    finally:
        notes.remove(note)


def doing(what: str) -> AbstractContextManager[None]:
    """Name a phase of the run, such as "Loading the model". The innermost phase is shown, with its duration."""
    return _noted(_PHASES, _Phase(what, time.monotonic()))


@contextmanager
def timed(what: str, metrics: dict[str, float], name: str) -> Iterator[None]:
    """`doing`, which also adds the block's seconds to `metrics[name]`."""
    started = time.perf_counter()
    with doing(what):
        yield
    metrics[name] = metrics.get(name, 0.0) + time.perf_counter() - started


def detail(describe: Callable[[], str]) -> AbstractContextManager[None]:
    """Show a text after the phase and its counts. Another thread calls `describe`, a few times a second at most."""
    return _noted(_DETAILS, describe)


def counting(
    what: str, done: Callable[[], int], total: int | None = None, *, in_bytes: bool = False
) -> AbstractContextManager[None]:
    """Show a count such as "12 of 64 responses", or "1.5 of 6.0 GiB written". Another thread calls `done`."""

    def describe() -> str:
        counts = [done()] if total is None else [done(), total]
        if not in_bytes:
            return f"{' of '.join(f'{count:,}' for count in counts)} {what}"
        power = min(max(int(math.log(max(*counts, 1), 1024)), 2), 4)
        return f"{' of '.join(f'{count / 1024**power:.1f}' for count in counts)} {'MGT'[power - 2]}iB {what}"

    return _noted(_COUNTS, describe)


def details() -> str:
    found = []
    for describe in _COUNTS + _DETAILS:
        with suppress(OSError):  # a file that it measures may just have been renamed
            found.append(describe())
    return " | ".join(filter(None, found))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Display:
    """Shows the notes on standard error, until `close`: in a terminal as one line, and in a log as occasional lines."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._printed: dict[_Phase, float] = {}
        self._is_drawn, self._drawing, self._closed = False, threading.RLock(), threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the terminal's line free for other text."""
        with self._drawing:
            if self._is_drawn:
                _write(_ERASE)
            self._is_drawn = False
            yield

    def close(self) -> None:
        with self.aside():
            self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_TICK):
            self._update(time.monotonic())

    def _update(self, now: float) -> None:
        phases, line = list(_PHASES), ""
        self._printed = {phase: self._printed.get(phase, phase.started) for phase in phases}
        if phases and self._is_due(phase := phases[-1], now):
            # A detail may be slow to come, so the lock is not held yet.
            self._printed[phase], parts = now, (phase.what, details(), duration(now - phase.started))
            line = printable(without_passwords(" | ".join(filter(None, parts))))
        with self.aside(), suppress(OSError):
            if not line or self._closed.is_set():
                return
            if self._is_terminal:
                # A line that wrapped could not be erased. The cursor waits at the start, where other text replaces it.
                _write(line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1] + "\r")
                self._is_drawn = True
            else:
                _write(line + "\n")

    def _is_due(self, phase: _Phase, now: float) -> bool:
        if self._is_terminal:
            return now - phase.started >= _TERMINAL_DELAY
        last = self._printed[phase]
        return now - last >= min(max(last - phase.started, _LEAST_PAUSE), _LONGEST_PAUSE)


def _write(text: str) -> None:
    with suppress(OSError):  # the reader may have gone
        sys.stderr.write(text)
        sys.stderr.flush()
