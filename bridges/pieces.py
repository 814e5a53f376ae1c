"""A weight's name and place in the whole model, which are the same in every layout and layer spec."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from megatron_rl.bridges.rules import WeightRule

Factor = Literal["a", "b"] | None


@dataclass(frozen=True)
class Piece:
    """Part `index` of `count` along `dim` of the parameter `name`, or of one expert's. `dim` is None if it is whole.

    A LoRA `factor` has the `rule` of the weight that it adapts.
    """

    name: str
    expert: int | None
    dim: int | None
    index: int
    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    rule: WeightRule = field(compare=False)
    layer: int | None = field(default=None, compare=False)
    factor: Factor = field(default=None, compare=False)

    @property
    def hf_names(self) -> list[str]:
        return self.rule.tensors(self.layer, self.expert)


class Slot(NamedTuple):
    """Where a piece lives: in `owner`, a parameter or buffer of `module`, or in one `row` of it."""

    module: torch.nn.Module
    owner: Tensor
    row: int | None

    @property
    def data(self) -> Tensor:
        """A fresh view, since DDP and offloading replace the owner's memory."""
        return self.owner.data if self.row is None else self.owner.data[self.row]
