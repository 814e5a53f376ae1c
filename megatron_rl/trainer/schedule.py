"""Decide how many groups are generated ahead of training, and which of them a step takes.

Every group that starts is taken exactly once, at most `max_staleness` steps after the step at which it started, and
by the run's last step. Nothing is dropped, because a step takes ready groups only if the steps that follow still have
room for all the others before their deadlines.

At most `max_staleness + 1` steps' groups are outstanding. With that many, every group is taken at its deadline and none
can overtake another. So the window shrinks while ready groups queue up, and grows again when a step finds too few.
"""

from collections import deque
from collections.abc import Set


class Schedule:
    """`size` is the number of groups in one step."""

    def __init__(self, size: int, max_staleness: int) -> None:
        self._size, self._max_staleness = size, max_staleness
        self._step = self._started = 0
        self._window = (max_staleness + 1) * size  # how many groups are outstanding once a step has begun
        self._surpluses: deque[int] = deque(maxlen=max_staleness + 1)  # of ready groups, when the last steps began
        self._latest = 0  # the last step that may train on a token of the current weights
        self._deadlines: dict[int, int] = {}  # of each group that has started and has not been taken

    def begin_step(self, steps_left: int, ready: int) -> range:
        """Return the numbers of the groups that start now. Call it once the engine has this step's weights.

        Args:
            steps_left: With this step.
            ready: How many groups wait to be taken.
        """
        steps, most = min(self._max_staleness + 1, steps_left), (self._max_staleness + 1) * self._size
        self._step, self._latest = self._step + 1, self._step + steps
        # Groups come in waves, so only a surplus that lasts counts. A change takes as many steps to show.
        self._surpluses.append(surplus := ready - self._size)
        self._window -= surplus if surplus < 0 else max(min(self._surpluses), 0) // (self._max_staleness + 1)
        self._window = min(max(self._window, 2 * self._size), most)  # two steps' groups let generation overlap training
        groups = range(self._started, self._started + min(self._window, steps * self._size) - len(self._deadlines))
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
