"""The script of a grading process. It is run by its path and imports nothing of ours, so it starts without torch.

It forks in two. The child calls the reward. The parent waits for a byte or the end of its standard input, which comes
at the latest when the driver dies, and then kills the child with all that it started. A thread could not do that
while a reward holds the interpreter's lock.
"""

import asyncio
import importlib.util
import inspect
import math
import mmap
import os
import pickle
import pkgutil
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any

Failure = tuple[str, str]  # its kind, and what follows "it" in a message
Scores = dict[str, Any]  # a finite float under `reward`, and further floats and strings
Outcome = Scores | Failure
_IMPORT_MACHINERY = ("<frozen ", pkgutil.__file__, importlib.__file__)


class Pulse:
    """When a grading process last showed life, and whose code it runs. The driver reads it even in a hang."""

    SIZE = 16

    def __init__(self, descriptor: int) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("q")

    def beat(self, number: int = 0) -> None:
        self._cells[0], self._cells[1] = time.monotonic_ns(), number

    @property
    def silence(self) -> float:
        return (time.monotonic_ns() - self._cells[0]) / 1e9

    @property
    def number(self) -> int:
        return self._cells[1]


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def call(function: Callable[[Any], Any], attempt: Any) -> Outcome:
    try:
        return checked(function(attempt))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # code that the model wrote may call exit()
        return raised(error)


async def call_async(function: Callable[[Any], Any], attempt: Any) -> Outcome:
    try:
        return checked(await function(attempt))
    except BaseException as error:  # even a cancellation: if it is ours, nothing waits for this outcome
        return raised(error)


def checked(result: Any) -> Outcome:
    if inspect.iscoroutine(result):
        result.close()
        return "not_a_number", "gave a coroutine. Await it, in a function that is itself an `async def`."
    given = result if isinstance(result, Mapping) else {"reward": result}
    if "reward" not in given:
        remedy = "Rename 'score', which is verl's name for it." if "score" in given else "Add the number to train on."
        return "not_a_number", f"gave a dict with the keys {list(given)!r:.100} and no 'reward'. {remedy}"
    scores: Scores = {}
    for name, value in given.items():
        under = f" under {name!r:.60}" if given is result else ""
        try:
            number = as_number(value) if name != "reward" or isinstance(value, Real) else None
        except OverflowError:
            return "not_a_number", f"gave a number{under} that is too large for a float."
        if not isinstance(name, str):
            return "not_a_number", f"gave a dict with the key {name!r:.60}, which is no string."
        if name == "reward" and (number is None or not math.isfinite(number)):
            return "not_a_number", f"gave {value!r:.100}{under}, not a number."
        if number is not None:
            scores[str.__str__(name)] = number
        elif isinstance(value, str):
            scores[str.__str__(name)] = str.__str__(value)  # the driver may lack the module of a subclass
        elif value is not None:
            return "not_a_number", f"gave {value!r:.100}{under}, not a number or a string."
    return scores


def as_number(value: Any) -> float | None:
    """A boolean counts as one, and so does an array or a tensor with no dimension."""
    value = value.item() if getattr(value, "shape", None) == () else value
    return float(value) if isinstance(value, Real) else None


def too_slow(timeout: float) -> Failure:
    return "timeout", f"took over reward.timeout={timeout:g} s."


def raised(error: BaseException) -> tuple[str, str]:
    """Describe a caught exception in short: its message, the line in the function that was called, and the last."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    lines = [f"{one.filename}, line {one.lineno}" for one in frames if not one.filename.startswith(_IMPORT_MACHINERY)]
    place = f" (at {', then '.join(dict.fromkeys([lines[0], lines[-1]]))})" if lines else ""
    message = "".join(traceback.format_exception_only(error)).strip()
    if len(message) > 500:  # a URL that is cut before its @ would show a password that nothing can recognize
        message = re.sub(r"://\S*$", "://", message[:500]) + "..."
    return "error", f"raised: {message}{place}"


def import_fault(error: BaseException) -> str:
    if isinstance(error, ValueError) and str(error).startswith("invalid format"):
        return "both parts of module:name must be Python names, such as my_code.rewards:score."
    return str(error) if isinstance(error, ImportError) else f"it {raised(error)[1]}"


def _load(name: str, file: str) -> Any:
    """Under its real name, so that a reward which imports `Attempt` gets the same class."""
    spec = importlib.util.spec_from_file_location(f"megatron_rl.trainer.{name}", Path(__file__).parent / file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(driver: Connection, pulse: Pulse) -> None:
    signals = _outlive_sigterm()
    _load("answers", "answers/__init__.py")
    attempts = _load("attempts", "attempts.py")
    name, pickled, timeout, sys.path[:] = driver.recv()
    try:
        if pickled:
            function = pickle.loads(pickled)
        else:
            function = pkgutil.resolve_name(name) if ":" in name else getattr(attempts, name)
        if function is attempts.math:  # its imports and first parse are slow, and no response's fault
            function(attempts.Attempt(text="$1 + x$", stopped=True, label="x + 1", row={}))
    except BaseException as error:
        driver.send(import_fault(error))
        return
    driver.send(is_async(function) if callable(function) else f"{function!r:.60} is not a function.")
    if is_async(function):
        _serve_async(driver, function, pulse, timeout, signals)
    while True:
        number, attempt = _receive(driver)
        signals.clear()
        outcome = call(function, attempt)
        # The signal also ended any program that the reward was running, so that outcome is not the response's.
        driver.send((number, call(function, attempt) if signals else outcome))


def _serve_async(driver: Connection, function: Any, pulse: Pulse, timeout: float, signals: list[int]) -> None:
    loop = _load("reward_loop", "reward_loop.py").RewardLoop(pulse.beat)

    async def grade(number: int, attempt: Any) -> None:
        before = len(signals)
        try:
            outcome = await loop.within(timeout, number, call_async(function, attempt))
            if len(signals) > before:
                outcome = await loop.within(timeout, number, call_async(function, attempt))
        except TimeoutError:
            outcome = too_slow(timeout)
        except asyncio.CancelledError as error:  # by a reward that cancels tasks which are not its own
            outcome = raised(error)
        driver.send((number, outcome))

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                asyncio.run_coroutine_threadsafe(grade(*_receive(driver)), loop)

    threading.Thread(target=listen, daemon=True).start()
    asyncio.set_event_loop(loop)
    loop.run_forever()


def _receive(driver: Connection) -> tuple[int, Any]:
    number, fields = driver.recv()
    attempts = sys.modules["megatron_rl.trainer.attempts"]
    fields["conversation"] = tuple(attempts.Turn(**turn) for turn in fields["conversation"])
    return number, attempts.Attempt(**fields)


def _outlive_sigterm() -> list[int]:
    """A scheduler sends SIGTERM to every process, and the driver then needs this one to finish its step.

    Returns the list to which each signal is added. Ignoring the signal would pass on to the reward's own children.
    """
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    return signals


def _main(descriptor: int, shared: int) -> None:
    """SIGTERM is blocked from the start, and in the parent it stays so."""
    if not (child := os.fork()):
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(descriptor, False)
        os.set_inheritable(shared, False)
        with suppress(EOFError, ConnectionError):
            _serve(Connection(descriptor), Pulse(shared))
        return
    os.close(descriptor)
    with suppress(OSError):
        os.setpgid(child, child)  # whichever of the two runs first
    os.read(0, 1)
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
