"""A weight's name and place in the whole model, which are the same in every layout and layer spec."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """Part `index` of `count` along `dim` of the parameter `name`, or of one expert's. `dim` is None if it is whole."""

    name: str
    expert: int | None
    dim: int | None
    index: int
    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Slot(NamedTuple):
    """Where a piece lives: in `owner`, a parameter or buffer of `module`, or in one `row` of it."""

    module: torch.nn.Module
    owner: Tensor
    row: int | None

    @property
    def data(self) -> Tensor:
        """A fresh view, since DDP and offloading replace the owner's memory."""
        return self.owner.data if self.row is None else self.owner.data[self.row]
