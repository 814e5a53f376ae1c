"""A bucket as SGLang reads it: whole tensors end to end in one buffer of bytes, with no padding."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.bridges.served_experts import expert_of

Share = frozenset[int] | None  # the routed experts that a reader needs, beside all other tensors. None is all.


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

    @cached_property
    def by_expert(self) -> dict[int | None, list[Entry]]:
        entries: dict[int | None, list[Entry]] = {}
        for entry in self.entries:
            entries.setdefault(expert_of(entry.name), []).append(entry)
        return entries

    @cached_property
    def bytes_by_expert(self) -> dict[int | None, int]:
        return {expert: sum(one.end - one.start for one in entries) for expert, entries in self.by_expert.items()}

    def within(self, share: Share) -> list[Entry]:
        if share is None:
            return self.entries
        groups = (entries for expert, entries in self.by_expert.items() if expert is None or expert in share)
        return sorted(chain.from_iterable(groups), key=attrgetter("start"))


class Bucket(NamedTuple):
    """`buffer` is exactly as long as the layout. It may be a view of a longer one."""

    layout: Layout
    buffer: Tensor

    def select(self, share: Share) -> "Bucket":
        """Return the tensors of a share. They are copied, unless they are all."""
        if len(entries := self.layout.within(share)) == len(self.layout.entries):
            return self
        layout = Layout({entry.name: (entry.shape, entry.dtype) for entry in entries})
        parts = [self.buffer[entry.start : entry.end] for entry in entries]  # still with the widest elements first
        return Bucket(layout, torch.cat(parts)) if parts else EMPTY


EMPTY = Bucket(Layout({}), torch.empty(0, dtype=torch.uint8, device="cpu"))
