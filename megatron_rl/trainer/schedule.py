"""Decide how many groups are generated ahead of training, and which of them a step takes.

Every group that starts is taken exactly once, at most `max_staleness` steps after the step at which it started, and
by the run's last step. Nothing is dropped, because a step takes ready groups only if the steps that follow still have
room for all the others before their deadlines.
"""

from collections.abc import Set


class Schedule:
    """`size` is the number of groups in one step."""

    def __init__(self, size: int, max_staleness: int) -> None:
        self._size, self._max_staleness = size, max_staleness
        self._step = self._started = 0
        self._latest = 0  # the last step that may train on a token of the current weights
        self._deadlines: dict[int, int] = {}  # of each group that has started and has not been taken

    def begin_step(self, steps_left: int) -> range:
        """Return the numbers of the groups that start now. Call it once the engine has this step's weights."""
        self._step, steps = self._step + 1, min(self._max_staleness + 1, steps_left)
        self._latest = self._step + steps - 1
        groups = range(self._started, self._started + steps * self._size - len(self._deadlines))
        self._started += len(groups)
        self._deadlines |= dict.fromkeys(groups, self._latest)
        return groups

    def restart(self, group: int) -> None:
        """The group has thrown its tokens away, and so is as young as one that starts now."""
        self._deadlines[group] = self._latest

    def take(self, ready: Set[int]) -> list[int] | None:
        """Return the step's groups, the most urgent of those that are ready, or None if the step has to wait."""
        if len(ready) < self._size:
            return None
        taken = set(sorted(ready, key=lambda group: (self._deadlines[group], group))[: self._size])
        left = {group: deadline for group, deadline in self._deadlines.items() if group not in taken}
        if any(ahead >= (deadline - self._step) * self._size for ahead, deadline in enumerate(sorted(left.values()))):
            return None
        self._deadlines = left
        return sorted(taken)
