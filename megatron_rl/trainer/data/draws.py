"""The order of the prompts. A seed and a position fix all that follows."""

import random
from array import array
from collections.abc import Callable, Iterator, Sequence

from megatron_rl.trainer.data.rows import Row


class Draws(Iterator[Row]):
    """Goes through the rows again and again, each time in a new order.

    Attributes:
        position: How many rows have been drawn, with those that were passed over. It is all that a checkpoint needs.
    """

    def __init__(self, rows: Sequence[Row], seed: int, position: int, fits: Callable[[Row], bool]) -> None:
        self.position, self._rows, self._fits = position, rows, fits
        self._random, self._passes, self._order = random.Random(seed), 0, array("q")

    def __next__(self) -> Row:
        while True:
            finished, at = divmod(self.position, count := len(self._rows))
            while self._passes <= finished:  # on resuming, earlier passes are shuffled again, but no row is read
                self._order, self._passes = self._shuffled(count), self._passes + 1
            self.position += 1
            if self._fits(row := self._rows[self._order[at]]):
                return row

    def _shuffled(self, count: int) -> "array[int]":
        """The order of `random.sample`, which checkpoints rely on, without a Python object for each row."""
        order = array("q", range(count))
        self._random.shuffle(order)
        self._random.randrange(1)  # `sample` draws for the last place too
        order.reverse()
        return order
