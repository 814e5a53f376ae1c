"""What the trainer and the plugin agree on: the bytes of a delta, and a tensor's checksum. Neither makes the host wait.

A delta is a row of bytes. It starts with the number of changed elements in each block of 255. A record follows for
each of those elements: its place in its block, and then its new bytes. Elements are compared and moved as integers, so
a NaN equals itself and -0.0 differs from 0.0.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

SUFFIX = ":delta"  # after the tensor's name
BLOCK = 255  # both a count and a place fit in a byte
_CHUNK_BLOCKS = 1 << 16  # bounds the int64 temporaries, and keeps each kernel far below 2**31 elements
_BASE, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


def _blocks(tensor: Tensor) -> int:
    return -(-tensor.numel() // BLOCK)


class Difference:
    """Between two contiguous tensors.

    Attributes:
        counts: The changed elements in each chunk. The caller brings those of many tensors to the host at once.
    """

    def __init__(self, old: Tensor, new: Tensor) -> None:
        self._new = _bits(new).view(-1)
        self._changed = new.new_zeros((_blocks(new), BLOCK), dtype=torch.bool)
        torch.ne(_bits(old).view(-1), self._new, out=self._changed.view(-1)[: new.numel()])
        self._in_block = self._changed.view(torch.uint8).sum(1, dtype=torch.uint8)
        self.counts = torch.stack([chunk.sum() for chunk in self._in_block.split(_CHUNK_BLOCKS)])

    def nbytes(self, counts: Sequence[int]) -> int:
        return len(self._in_block) + sum(counts) * (1 + self._new.itemsize)

    def encode(self, counts: Sequence[int], delta: Tensor) -> None:
        blocks, width = len(self._in_block), self._new.itemsize
        delta[:blocks] = self._in_block
        chunks = self._changed.split(_CHUNK_BLOCKS), self._new.split(_CHUNK_BLOCKS * BLOCK)
        for records, changed, new in zip(delta[blocks:].view(-1, 1 + width).split(list(counts)), *chunks, strict=True):
            if len(records):
                places = torch.nonzero_static(changed.view(-1), size=len(records)).view(-1)
                records[:, 0] = places % BLOCK
                records[:, 1:] = new[places].view(torch.uint8).view(-1, width)


def apply_delta(delta: Tensor, tensor: Tensor) -> None:
    """Write the changed elements into a contiguous tensor. Damaged bytes give wrong elements, and never a fault."""
    blocks, bits = _blocks(tensor), _bits(tensor).view(-1)
    if len(delta) == blocks:
        return
    ends, first = delta[:blocks].cumsum(0), 0
    for records in delta[blocks:].view(-1, 1 + tensor.itemsize).split(_CHUNK_BLOCKS * BLOCK):
        numbers = torch.arange(first, first := first + len(records), device=delta.device)
        places = torch.add(records[:, 0], torch.searchsorted(ends, numbers, right=True), alpha=BLOCK)
        values = records[:, 1:].clone(memory_format=torch.contiguous_format).view(-1).view(bits.dtype)
        bits.index_copy_(0, places.clamp_(max=len(bits) - 1), values)


def checksum(part: Tensor, offset: int, strides: Sequence[int]) -> Tensor:
    """Return the sum of `bits[i] * base ** i` modulo 2**64, where `i` is an element's index in the whole tensor.

    So the checksums of a tensor's parts add up to the tensor's, however the server has cut it.

    Args:
        offset, strides: Where `part` lies in the whole tensor, as for `as_strided`.
    """
    if part.numel() > _CHUNK_BLOCKS * BLOCK:
        dim = max(range(part.ndim), key=part.size)
        first, second = part.chunk(2, dim)
        return checksum(first, offset, strides) + checksum(second, offset + first.size(dim) * strides[dim], strides)
    total = _bits(part) if part.ndim else _bits(part).long()
    for length, stride in zip(reversed(part.shape), reversed(strides), strict=True):
        total = (total * _powers(stride, length, part.device)).sum(-1)
    return total * signed(pow(_BASE, offset, _MODULUS))


def signed(number: int) -> int:
    """Wrap it around as an int64 does."""
    return (number + _MODULUS // 2) % _MODULUS - _MODULUS // 2


@functools.lru_cache(maxsize=256)
def _powers(stride: int, length: int, device: torch.device) -> Tensor:
    factors = np.full(length, pow(_BASE, stride, _MODULUS), dtype=np.uint64)
    factors[:1] = 1
    return torch.from_numpy(factors.cumprod().view(np.int64)).to(device)
