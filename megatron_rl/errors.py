"""The library's exceptions, told apart by what is still usable afterwards."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A sample, option or file cannot be used. The workers remain usable.

    Most inputs are checked before any work starts. One that shows only later, such as a metric with two reductions or
    a tensor that does not fit an engine, can follow a change. docs/worker.md lists those cases.
    """


class DamagedError(InputError):
    """A checkpoint was read, and is not what was written. A file that cannot be read just now is not damaged."""


class WorkerError(RuntimeError):
    """A rank raised, died or missed its deadline. The message names the rank."""


class LossError(WorkerError):
    """A loss raised or returned the wrong thing. The step's gradients are dropped; the workers remain usable."""


class RolloutError(RuntimeError):
    """A server refused a call or did not answer. The message names it and quotes it. The workers remain usable."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to `name`, or lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
