"""What an episode and a reward say about an attempt beside its reward, and which of that is logged."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from megatron_rl import Sample
from megatron_rl.trainer.batch import mean_of
from megatron_rl.trainer.reward_script import as_number

RESERVED = ("reward", "stopped", "sft_weight")  # the keys of `Sample.extra` that the trainer itself sets
MAX_NAMES, _MAX_NAME_LENGTH = 200, 100


def episode_extra(samples: Sequence[Sample]) -> dict[str, Any]:
    """A number is the mean over the samples that have it, and anything else is that of the last."""
    columns = defaultdict(list)
    for sample in samples:
        for name, value in sample.extra.items():
            if name not in RESERVED:
                columns[name].append(value)
    extra = {}
    for name, values in columns.items():
        numbers = [number for number in map(_number, values) if number is not None]
        extra[name] = mean_of(numbers) if len(set(numbers)) > 1 else values[-1]
    return extra


def is_same(first: Any, second: Any) -> bool:
    return plain(first, for_json=True) == plain(second, for_json=True)


def plain(value: Any, *, for_json: bool = False) -> Any:
    """Return a copy made of lists, dicts, strings and numbers, which a process without torch can read."""
    try:
        return to_jsonable_python(
            value,
            bytes_mode="base64",
            inf_nan_mode="null" if for_json else "constants",
            fallback=lambda one: one.tolist() if hasattr(one, "tolist") else str(one),
        )
    except (ValueError, TypeError, RuntimeError):  # it contains itself, or has a key that JSON cannot
        return str(value)


class LoggedNames:
    """Admits a bounded number of names, since one that is made of a row's id would flood the log and the dashboards."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._refused: str | None = None
        self._has_warned = False

    def pick(self, extra: Mapping[str, Any]) -> dict[str, float]:
        """Return the finite numbers whose names are admitted."""
        picked = {}
        for name, value in extra.items():
            if (number := _number(value)) is None or not math.isfinite(number):
                continue
            if len(self._names) < MAX_NAMES and len(str(name)) <= _MAX_NAME_LENGTH and str(name).isprintable():
                self._names.add(name)
            if name in self._names:
                picked[name] = number
            else:
                self._refused = name
        return picked

    def warnings(self) -> list[str]:
        """There is at most one in a run."""
        if self._refused is None or self._has_warned:
            return []
        self._has_warned = True
        return [
            f"{self._refused!r:.60} is not logged: a run logs the first {MAX_NAMES} names of extras and reward "
            f"components, of up to {_MAX_NAME_LENGTH} printable characters each."
        ]


def _number(value: Any) -> float | None:
    with suppress(OverflowError):
        return as_number(value)
    return None
