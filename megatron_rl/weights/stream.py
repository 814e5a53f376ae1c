"""A plain stream of tensors as a weight source, in this process alone."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.source import Delivery, Shapes, WeightSource, check_shapes


class StreamSource(WeightSource):
    """A whole model need not fit in memory, so a stream that may be needed twice is kept in a file.

    Args:
        shapes: What the stream must hold. It is checked as it is read.
    """

    def __init__(self, stream: Iterable[Mapping[str, Tensor]], shapes: Shapes) -> None:
        self.shapes, self.nbytes, self._unread = shapes, 0, self._packed(stream)
        self._file: IO[bytes] | None = None
        self._kept: list[Layout] = []

    def buckets(self, delivery: Delivery, allocate: Callable[[int], Tensor], *, again: bool) -> Iterator[Bucket]:
        if self._file is not None:
            self._file.seek(0)
            for layout in self._kept:
                yield Bucket(layout, torch.from_numpy(np.fromfile(self._file, np.uint8, layout.nbytes)))
        for bucket in self._unread:
            if again:
                self._keep(bucket)
            yield bucket

    def _packed(self, stream: Iterable[Mapping[str, Tensor]]) -> Iterator[Bucket]:
        shapes: dict[str, torch.Size] = {}
        for tensors in filter(None, stream):
            shapes |= (own := {name: tensor.shape for name, tensor in tensors.items()})
            check_shapes(own, self.shapes, whole=False)
            layout = Layout({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
            buffer = torch.empty(layout.nbytes, dtype=torch.uint8)
            for name, view in layout.views(buffer).items():
                view.copy_(tensors[name].detach())
            self.nbytes += layout.nbytes
            yield Bucket(layout, buffer)
        check_shapes(shapes, self.shapes, whole=True)

    def _keep(self, bucket: Bucket) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            bucket.buffer.numpy().tofile(self._file)
        except OSError as error:
            raise InputError(
                f"verify='all' keeps a copy of the stream in {tempfile.gettempdir()}, which failed: {error}. "
                "Set TMPDIR to a folder with room for the model, or use update_weights."
            ) from None
        self._kept.append(bucket.layout)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
