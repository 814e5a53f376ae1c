"""A model's last module: the output layer, or a critic's value head. It sees only rows that predict trained tokens.

Every micro-batch calls it, an empty one too, and the loss runs inside that call. So a backend may keep the head's
weight sharded at all other times.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor

from megatron_rl.device import Device
from megatron_rl.kernels.head import Head
from megatron_rl.packing.pack import Pack


@dataclass
class TrainedRows:
    """Every TP and CP rank evaluates the whole loss, and passes back only the gradient of its own share.

    Attributes:
        members: The micro-batch's samples, as places in the rank's batch.
        hidden: This CP rank's rows, the same on each of its TP ranks.
    """

    members: list[int]
    pack: Pack
    hidden: Tensor
    device: Device
    cp_group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        self.tokens, self._slots = sum(self.pack.lengths), self.device.take(self.pack.slots)

    def own(self, values: Tensor) -> Tensor:
        """From one entry per trained token, in sample order, take those of this rank's rows."""
        return self.device.take(values)[self._slots]

    def join(self, values: Tensor) -> Tensor:
        """The reverse of `own`: put every CP rank's entries together."""
        if self.cp_group is None or self.cp_group.size() == 1:
            return values
        spread = values.new_zeros((self.tokens, *values.shape[1:])).index_copy(0, self._slots, values)
        return reduce_from_tensor_model_parallel_region(spread, self.cp_group)


# Gets a micro-batch's rows with the `Head`, or for a critic with a function from hidden states to values. It may return
# a scalar to differentiate.
OnOutput = Callable[[TrainedRows, Any], Tensor | None]


def run_head(rows: TrainedRows, on_output: OnOutput, head: Callable[[], Any]) -> Tensor:
    # An empty micro-batch, or one whose loss failed, still goes backward through every collective that peers wait in.
    nothing = rows.hidden[:0].sum()
    total = on_output(rows, head()) if rows.members else None
    return nothing if total is None else total + nothing


class OutputLayer(torch.nn.Module):
    """Args:
    weight: None where the same module holds the embedding that it is tied to. `forward` is then given that.
    options: The other arguments of `Head`.
    """

    lora: Any

    def __init__(self, weight: torch.nn.Parameter | None, **options: Any) -> None:
        super().__init__()
        self.weight, self._options = weight, options
        self.gradient_buffers: Mapping[Tensor, Tensor] = {}

    def forward(self, rows: TrainedRows, on_output: OnOutput, tied: Tensor | None = None) -> Tensor:
        def head() -> Head:
            weight: Any = self.weight if tied is None else tied
            lora = self.lora.for_head() if hasattr(self, "lora") else None
            return Head(weight=weight, lora=lora, gradient_buffers=self.gradient_buffers, **self._options)

        return run_head(rows, on_output, head)


class ValueHead(torch.nn.Module):
    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.empty(shape, dtype=dtype)) for shape in ((1, width), 1))

    def forward(self, rows: TrainedRows, on_output: OnOutput) -> Tensor:
        return run_head(rows, on_output, lambda: self._values)

    def _values(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.float(), self.weight.float(), self.bias.float()).squeeze(1)
