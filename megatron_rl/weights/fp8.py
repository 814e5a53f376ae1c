"""Quantize buckets to block FP8 on their way to a transport. A matrix and its scales share a bucket.

A block's largest magnitude becomes E4M3's largest value, as in DeepSeek-V3's checkpoint. Matrices of one shape are
quantized together, so a bucket takes a few launches however many experts it has, and the host never waits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.bridges.quantized import FP8_SCALES
from megatron_rl.weights.bucket import Bucket, Layout

_E4M3 = torch.float8_e4m3fn
_CHUNK = 1 << 25  # the elements that are in fp32 at a time
_LEAST = 1e-30  # a block below this counts as zero, since its factor could overflow


@dataclass(frozen=True, kw_only=True)
class FP8Weights:
    """A stage of an update.

    Attributes:
        names: Of the matrices that the servers hold in FP8.
        block: The rows and columns that share a scale. The last blocks of a matrix may be smaller.
        powers_of_two: Whether the scales are rounded up to these, which a config calls `ue8m0`.
    """

    names: frozenset[str]
    block: tuple[int, int] = (128, 128)
    powers_of_two: bool = False

    def __call__(self, bucket: Bucket, new: Callable[[Layout], Bucket]) -> Bucket:
        tensors = bucket.layout.views(bucket.buffer)
        alike: dict[tuple[tuple[int, ...], torch.dtype], list[str]] = defaultdict(list)
        for name, shape, dtype, *_ in bucket.layout.entries:
            if name in self.names:
                alike[shape, dtype].append(name)
        kept = [name for name in tensors if name not in self.names]
        wanted = {name: (tuple(tensors[name].shape), tensors[name].dtype) for name in kept}
        for (shape, _), names in alike.items():  # a layout keeps this order, so they will be neighbours
            blocks = tuple(-(-size // edge) for size, edge in zip(shape, self.block, strict=True))
            wanted |= dict.fromkeys(names, (shape, _E4M3))
            wanted |= {name + FP8_SCALES: (blocks, torch.float32) for name in names}
        result = new(Layout(wanted))
        places = {entry.name: entry for entry in result.layout.entries}
        # A transport's memory may be the host's, and each copy to that would wait.
        is_apart = result.buffer.device != bucket.buffer.device
        buffer = bucket.buffer.new_empty(result.layout.nbytes) if is_apart else result.buffer

        def stacked(first: str, count: int) -> Tensor:
            _, shape, dtype, start, end = places[first]
            return buffer[start : start + count * (end - start)].view(dtype).view(count, *shape)

        for name in kept:
            stacked(name, 1)[0].copy_(tensors[name])
        for names in alike.values():
            values, scales = stacked(names[0], len(names)), stacked(names[0] + FP8_SCALES, len(names))
            self._quantize([tensors[name] for name in names], values, scales)
        if is_apart:
            result.buffer.copy_(buffer)
        return result

    def _quantize(self, matrices: Sequence[Tensor], values: Tensor, scales: Tensor) -> None:
        """Fill `values` and `scales`, which have a leading axis for the matrices. These all have one shape."""
        (rows, columns), height = matrices[0].shape, self.block[0]
        together = max(_CHUNK // (rows * columns), 1)
        stripes = max(_CHUNK // (height * columns), 1)
        for first in range(0, len(matrices), together):
            these = slice(first, first + together)
            for top in range(0, scales.shape[1], stripes):
                band = slice(top * height, (top + stripes) * height)
                stack = torch.stack([matrix[band] for matrix in matrices[these]])
                self._quantize_stack(stack, values[these, band], scales[these, top : top + stripes])

    def _quantize_stack(self, stack: Tensor, values: Tensor, scales: Tensor) -> None:
        (count, rows, columns), (_, down, across), (height, width) = stack.shape, scales.shape, self.block
        if rows % height or columns % width:
            stack = F.pad(stack, (0, -columns % width, 0, -rows % height))
        blocks = stack.view(count, down, height, across, width)
        largest = torch.linalg.vector_norm(blocks, math.inf, dim=4).amax(2).float()
        factors = torch.where(largest > _LEAST, torch.finfo(_E4M3).max / largest, 1.0)
        if self.powers_of_two:
            factors = factors.reciprocal().log2().ceil().neg().exp2()
        scales.copy_(factors.reciprocal())
        values.copy_((blocks * factors[:, :, None, :, None]).view(stack.shape)[:, :rows, :columns])
