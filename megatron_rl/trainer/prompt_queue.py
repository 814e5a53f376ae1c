"""The order in which a run draws its rows. Across restarts, no row is lost and none is trained on twice."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from megatron_rl import InputError
from megatron_rl.trainer.data import PromptFile, Row
from megatron_rl.trainer.data.draws import Draws


class PromptQueue:
    """One thread may draw while another takes the state. A row is known by its position in the order of the seed."""

    def __init__(self, data: PromptFile, seed: int, tokenizer: Any) -> None:
        self._data, self._seed, self._tokenizer, self._lock = data, seed, tokenizer, threading.Lock()
        self.restore({"position": 0})

    def state(self) -> dict[str, Any]:
        with self._lock:
            return {"position": self._draws.position, "untrained": sorted([*self._held.values(), *self._owed])}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._draws = self._data.draws(self._seed, state["position"], tokenizer=self._tokenizer)
        self._again = Draws(self._data.rows, self._seed, 0, lambda row: True)
        self._owed: deque[int] = deque(state.get("untrained", ()))
        self._held: dict[int, int] = {}

    def draw(self, fits: Callable[[Row], bool], *, group: int | None = None) -> Row:
        """Return the next row that fits, starting with those that an earlier start of the run did not train on.

        Args:
            group: The row counts as not trained on until this group is released, or draws another in its place.
        """
        with self._lock:
            for _ in range(len(self._owed) + 2 * len(self._data.rows)):  # a whole pass at least
                draws = self._again if self._owed else self._draws
                if self._owed:
                    draws.position = self._owed.popleft()
                if fits(row := next(draws)):
                    if group is not None:
                        self._held[group] = draws.position - 1
                    return row
        raise InputError(f"No row fits both when sampled and with its own response. {self._data}")

    def release(self, groups: Iterable[int]) -> None:
        with self._lock:
            for group in groups:
                del self._held[group]
