"""A weight's name and place in the whole model, which are the same in every layout and layer spec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_rl.bridges.rules import WeightRule

Factor = Literal["a", "b"] | None


@dataclass(frozen=True)
class Piece:
    """Part `index` of `count` along `dim` of the parameter `name`, or of one expert's. `dim` is None if it is whole.

    A LoRA `factor` has the `rule` of the weight that it adapts. Where the parts are not equally long, `first` says
    where along `dim` this one starts.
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
    first: int | None = None

    @property
    def hf_names(self) -> list[str]:
        return self.rule.tensors(self.layer, self.expert)


class Holder(Protocol):
    """Where a piece lives. `data` is a view of its values, which may be in a wider dtype than the piece's."""

    @property
    def data(self) -> Tensor: ...


Slots = Mapping[Piece, Sequence[Holder]]


class Slot(NamedTuple):
    """A `Holder` in Megatron's modules: `owner`, a parameter or buffer of `module`, or one `row` of it."""

    module: torch.nn.Module
    owner: Tensor
    row: int | None

    @property
    def data(self) -> Tensor:
        """A fresh view, since DDP and offloading replace the owner's memory."""
        return self.owner.data if self.row is None else self.owner.data[self.row]
