"""Where a rank's values lie in a parameter that `fully_shard` has cut along its first axis, or in a whole one."""

import math
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def held(tensor: Tensor) -> range:
    """Return this rank's run of the flattened tensor."""
    if not isinstance(tensor, DTensor):
        return range(tensor.numel())
    start = dist.get_rank() * -(-len(tensor) // dist.get_world_size()) * math.prod(tensor.shape[1:])
    return range(start, start + local(tensor).numel())


class Shard(NamedTuple):
    """A `Holder`: the run of the flattened `owner` that begins at `start`, all of which this rank holds."""

    owner: Tensor
    start: int
    shape: tuple[int, ...]

    @property
    def data(self) -> Tensor:
        return self.within(local(self.owner))

    def within(self, values: Tensor) -> Tensor:
        """Return the same part of a tensor that has an entry for each of this rank's values of `owner`."""
        return values.view(-1).narrow(0, self.start - held(self.owner).start, math.prod(self.shape)).view(self.shape)
