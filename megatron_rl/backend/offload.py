"""Move tensors' memory to the host and back, with every tensor and every view of it staying the same object.

Megatron's parameters, gradients and optimizer shards are views of a few flat buffers, so what moves is the storage
under them. On a CPU the same code runs, and gains nothing.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from megatron_rl.device import Device

_BLOCK_BYTES = 1 << 26  # torch rounds pinned memory up to a power of two, which could double a large buffer


class _Parked(NamedTuple):
    storage: UntypedStorage
    size: int
    copy: list[Tensor] | None  # None for one that held only zeros

    def fill(self) -> None:
        self.storage.resize_(self.size)
        if self.copy is None:
            _as_bytes(self.storage).zero_()
        else:
            for block, saved in zip(_as_bytes(self.storage).split(_BLOCK_BYTES), self.copy, strict=True):
                block.copy_(saved)


class HostStore:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._parked: list[_Parked] = []

    def park(self, tensors: Iterable[Tensor], *, are_zero: bool = False) -> None:
        """Free the device's memory under these tensors. Reading one before `restore` would crash the process."""
        on_gpu = self._device.place.type == "cuda"
        for tensor in tensors:
            storage = tensor.untyped_storage()
            # An empty storage has been parked through another of its views. A fixed one is shared with NumPy.
            if storage.device == self._device.place and (size := storage.nbytes()) and storage.resizable():
                blocks = _as_bytes(storage).split(_BLOCK_BYTES)
                copy = None if are_zero else [_on_host(block, on_gpu) for block in blocks]
                self._parked.append(_Parked(storage, size, copy))
                storage.resize_(0)

    def restore(self) -> None:
        """If the device runs out of memory, the rest stays parked and a later call goes on from there."""
        while self._parked:
            self._parked[-1].fill()
            self._parked.pop()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Bring all back for a block that only reads it, and then free it again without another copy."""
        try:
            for parked in self._parked:
                parked.fill()
            yield
        finally:
            for parked in self._parked:
                parked.storage.resize_(0)


def _on_host(block: Tensor, pinned: bool) -> Tensor:
    return torch.empty(len(block), dtype=torch.uint8, pin_memory=pinned).copy_(block)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
