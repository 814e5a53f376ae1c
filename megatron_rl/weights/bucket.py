"""A bucket as SGLang reads it: whole tensors end to end in one buffer of bytes, with no padding."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    end: int


class Layout:
    def __init__(self, tensors: Mapping[str, tuple[Sequence[int], torch.dtype]]) -> None:
        self.entries: list[Entry] = []
        self.nbytes = 0
        # With the widest elements first, each tensor starts at a multiple of its own element's size.
        for name, (shape, dtype) in sorted(tensors.items(), key=lambda item: -item[1][1].itemsize):
            start, self.nbytes = self.nbytes, self.nbytes + math.prod(shape) * dtype.itemsize
            self.entries.append(Entry(name, tuple(shape), dtype, start, self.nbytes))

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {one.name: buffer[one.start : one.end].view(one.dtype).view(one.shape) for one in self.entries}


class Bucket(NamedTuple):
    """`buffer` is exactly as long as the layout. It may be a view of a longer one."""

    layout: Layout
    buffer: Tensor
