"""A system in a process of its own, which loads once and then waits for its turns. Its peak memory is its own."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save_file

from benchmarks.isolated import fresh_process, peak_bytes, release_free_memory, reset_peak
from benchmarks.systems import load_system
from benchmarks.systems.base import Setup, System

_system: System  # in the system's own process


class Turn(NamedTuple):
    seconds: float
    peak_bytes: int


class Player:
    def __init__(self, name: str, setup: Setup, cleanup: ExitStack) -> None:
        self._process = cleanup.enter_context(fresh_process())
        self._process.submit(_load, name, setup).result()

    def take_turn(self, samples: list[dict], gradient: Path | None = None) -> Turn:
        """Make one update, and then write its gradient to a file."""
        return self._process.submit(_take_turn, samples, gradient).result()


def _load(name: str, setup: Setup) -> None:
    import transformers

    global _system
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    _system = load_system(name, setup)


def _take_turn(samples: list[dict], gradient: Path | None) -> Turn:
    reset_peak()
    update = _system.update(samples)
    turn = Turn(update.seconds, peak_bytes())
    if gradient is not None:
        save_file(_system.gradient(update), gradient)
    release_free_memory()  # the next system needs the room
    return turn
