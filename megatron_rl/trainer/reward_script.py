"""The script of a grading process. It is run by its path and imports nothing of ours, so it starts without torch.

It forks in two. The child calls the reward. The parent waits for a byte or the end of its standard input, which comes
at the latest when the driver dies, and then kills the child with all that it started. A thread could not do that
while a reward holds the interpreter's lock.
"""

import importlib.util
import math
import os
import pickle
import pkgutil
import re
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any

Failure = tuple[str, str]  # its kind, and what follows "it" in a message
Outcome = float | Failure
_IMPORT_MACHINERY = ("<frozen ", pkgutil.__file__, importlib.__file__)


def call(function: Callable[[Any], Any], attempt: Any) -> Outcome:
    try:
        return checked(function(attempt))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # code that the model wrote may call exit()
        return raised(error)


def checked(reward: Any) -> Outcome:
    try:
        if isinstance(reward, Real) and math.isfinite(reward):
            return float(reward)
    except OverflowError:
        return "not_a_number", "gave a number that is too large for a float."
    return "not_a_number", f"gave {reward!r:.100}, not a number."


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


def _serve(driver: Connection) -> None:
    signals = _outlive_sigterm()
    _load("answers", "answers/__init__.py")
    attempts = _load("attempts", "attempts.py")
    name, pickled, sys.path[:] = driver.recv()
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
    driver.send(None if callable(function) else f"{function!r:.60} is not a function.")
    while True:
        attempt = attempts.Attempt(**driver.recv())
        signals.clear()
        outcome = call(function, attempt)
        # The signal also ended any program that the reward was running, so that outcome is not the response's.
        driver.send(call(function, attempt) if signals else outcome)


def _outlive_sigterm() -> list[int]:
    """A scheduler sends SIGTERM to every process, and the driver then needs this one to finish its step.

    Returns the list to which each signal is added. Ignoring the signal would pass on to the reward's own children.
    """
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    return signals


def _main(descriptor: int) -> None:
    """SIGTERM is blocked from the start, and in the parent it stays so."""
    if not (child := os.fork()):
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(descriptor, False)
        with suppress(EOFError, ConnectionError):
            _serve(Connection(descriptor))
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
    _main(int(sys.argv[1]))
