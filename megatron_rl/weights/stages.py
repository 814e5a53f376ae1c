"""Change each bucket between the gather and the transport, as quantizing does.

A stage runs on every rank that gets a bucket with tensors, and uses no collective. A tensor's name says which of a
server's ranks need it, so a name that a stage derives must have the original in it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_rl.weights.bucket import EMPTY, Bucket, Layout

NewBucket = Callable[[Layout], Bucket]  # an unfilled one, which a stage may ask for once
Stage = Callable[[Bucket, NewBucket], Bucket]


class Stages:
    """Only the last stage writes to the memory that `allocate` gives. A result stays intact while the next is made."""

    def __init__(self, stages: Sequence[Stage], device: torch.device, allocate: Callable[[int], Tensor]) -> None:
        self._stages, self._device, self._allocate = stages, device, allocate
        self._buffers = [EMPTY.buffer] * 2

    def allocate_input(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device) if self._stages else self._allocate(size)

    def run(self, bucket: Bucket) -> Bucket:
        if not self._stages:
            return bucket
        self._buffers.reverse()
        for stage, new in zip(self._stages, [*[self._scratch] * (len(self._stages) - 1), self._output], strict=True):
            bucket = stage(bucket, new) if bucket.layout.entries else bucket
        if bucket.buffer.data_ptr() != self._buffers[0].data_ptr():  # the last stage has returned its input
            bucket = Bucket(bucket.layout, self._output(bucket.layout).buffer.copy_(bucket.buffer))
        if self._device.type == "cuda":  # another process or thread reads the buffer next
            torch.cuda.current_stream(self._device).synchronize()
        return bucket

    def _scratch(self, layout: Layout) -> Bucket:
        return Bucket(layout, self.allocate_input(layout.nbytes))

    def _output(self, layout: Layout) -> Bucket:
        if len(self._buffers[0]) < layout.nbytes:
            self._buffers[0] = self._allocate(layout.nbytes)
        return Bucket(layout, self._buffers[0][: layout.nbytes])
