"""A bucket as SGLang reads it: whole tensors end to end in one buffer of bytes, with no padding."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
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
        views: dict[str, Tensor] = {}
        for dtype, group in groupby(self.entries, attrgetter("dtype")):  # few calls, for a MoE's thousands of tensors
            run = list(group)
            sizes = [(one.end - one.start) // dtype.itemsize for one in run]
            parts = buffer[run[0].start : run[-1].end].view(dtype).split_with_sizes(sizes)
            views |= {one.name: part.view(one.shape) for one, part in zip(run, parts, strict=True)}
        return views


class Bucket(NamedTuple):
    """`buffer` is exactly as long as the layout. It may be a view of a longer one."""

    layout: Layout
    buffer: Tensor
