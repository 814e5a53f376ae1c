"""The script of a grading process. It is run by its path and imports nothing of ours, so it starts without torch.

It forks in two. The child calls the reward. The parent waits for a byte or the end of its standard input, which comes
at the latest when the driver dies, and then kills the child with all that it started. A thread could not do that
while a reward holds the interpreter's lock.
"""

import importlib
import importlib.util
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any

Outcome = float | tuple[str, str]  # a reward, or the kind of failure and its description


def call(function: Callable[[Any], Any], attempt: Any) -> Outcome:
    try:
        return checked(function(attempt))
    except Exception:
        return "error", f"raised:\n{traceback.format_exc().rstrip()}"


def checked(reward: Any) -> Outcome:
    if isinstance(reward, Real) and math.isfinite(reward):
        return float(reward)
    return "not_a_number", f"gave {reward!r:.100}, not a number."


def _load_attempts() -> Any:
    """Under its real name, so that a reward which imports `Attempt` gets the same class."""
    spec = importlib.util.spec_from_file_location("megatron_rl.trainer.attempts", Path(__file__).parent / "attempts.py")
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(driver: Connection) -> None:
    attempts = _load_attempts()
    name, sys.path[:] = driver.recv()
    module, colon, attribute = name.partition(":")
    try:
        function = getattr(importlib.import_module(module), attribute) if colon else getattr(attempts, name)
        if not callable(function):
            raise TypeError(f"{function!r:.60} is not a function")
        if function is attempts.math:  # its imports and first parse are slow, and no response's fault
            function(attempts.Attempt(text="1", stopped=True, label="1", row={}))
    except Exception as error:
        driver.send(str(error) if isinstance(error, ImportError | AttributeError) else traceback.format_exc().rstrip())
        return
    driver.send(None)
    while True:
        driver.send(call(function, attempts.Attempt(**driver.recv())))


def _main(descriptor: int) -> None:
    if not (child := os.fork()):
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(descriptor, False)
        with suppress(EOFError, ConnectionError):
            _serve(Connection(descriptor))
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process; this one must go last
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
