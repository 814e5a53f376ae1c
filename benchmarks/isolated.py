"""Run a measurement in a fresh process, so that its peak memory is its own."""

import ctypes
import gc
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def peak_bytes() -> int:
    """Return this process's largest resident size since it started, or since `reset_peak`. Linux only."""
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM:")]
    return int(line.split()[1]) * 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def release_free_memory() -> None:
    """Hand what glibc has kept of freed memory back to the system."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def fresh_process() -> ProcessPoolExecutor:
    """Return a pool of one process, which keeps its state from call to call."""
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    with fresh_process() as pool:
        return pool.submit(function, *args).result()
