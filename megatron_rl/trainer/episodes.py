"""Run the user's own rollout function, on all the episodes of a step at once."""

import asyncio
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl import InputError, Sample
from megatron_rl.rollout import Episode
from megatron_rl.trainer.plugins import find


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a rollout function is given beside its `Episode`. Provisional.

    Attributes:
        label: The row's right answer as the file has it, or None if the file has no such column.
        row: All the row's columns.
    """

    label: Any
    row: Mapping[str, Any]
    tokenizer: Any


class RolloutFunction:
    def __init__(self, name: str) -> None:
        self._name, self._function = name, find("rollout.function", name, {})
        if not inspect.iscoroutinefunction(self._function):
            raise InputError(f"rollout.function={name!r} must be an `async def` of an episode and a task.")

    def run(self, jobs: Sequence[tuple[Episode, Task]]) -> list[list[Sample]]:
        async def run_all() -> list[Any]:
            return await asyncio.gather(*(self._function(*job) for job in jobs))

        found = [[result] if isinstance(result, Sample) else result for result in asyncio.run(run_all())]
        for result in found:
            if not (isinstance(result, list) and result and all(isinstance(one, Sample) for one in result)):
                raise InputError(f"{self._name} returned {result!r:.80}, not episode.sample() or a list of samples.")
        return found
