"""Run one step after another in a child process. A failure may have broken its CUDA context, so it is then replaced."""

import importlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from typing import Any, TypeVar

from benchmarks.isolated import fresh_process

T = TypeVar("T")


class StepFailed(Exception):
    """The message is one line. The traceback has been printed."""


class Runner:
    def __init__(self, total_seconds: float, step_seconds: float) -> None:
        self._end, self._step_seconds = time.monotonic() + total_seconds, step_seconds
        self._child: tuple[ProcessPoolExecutor, int] | None = None

    def run(self, function: Callable[..., T], *args: Any) -> T:
        if time.monotonic() >= self._end:
            raise StepFailed("no time was left")
        try:
            if self._child is None:
                pool = fresh_process()
                self._child = pool, pool.submit(_start).result()
            limit = min(self._step_seconds, self._end - time.monotonic())
            if not wait([future := self._child[0].submit(function, *args)], limit).done:
                raise TimeoutError(f"no result after {limit:.0f} s")
            return future.result()
        except Exception as error:
            traceback.print_exc()
            self.close(kill=not isinstance(error, BrokenExecutor))
            raise StepFailed(f"{type(error).__name__}: {error}".splitlines()[0]) from None

    def close(self, kill: bool = False) -> None:
        if self._child is not None:
            (pool, pid), self._child = self._child, None
            if kill:
                os.kill(pid, signal.SIGKILL)
            pool.shutdown()


def _start() -> int:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    # transformers' layers bind flash-linear-attention's kernels as they are imported. Those round fp32 to TF32.
    sys.modules["fla"] = None
    for name in ("qwen3_5", "qwen3_5_moe", "nemotron_h"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    del sys.modules["fla"]
    return os.getpid()
