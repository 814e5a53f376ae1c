"""Quantize buckets to block FP8 on their way to a transport. A matrix and its scales share a bucket.

A block's largest magnitude becomes E4M3's largest value, as in DeepSeek-V3's checkpoint. Matrices of one shape are
quantized together, so a bucket takes a few launches however many experts it has, and the host waits only at its end.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.bridges.quantized import FP8_SCALES
from megatron_rl.weights.bucket import Bucket, Entry, Layout
from megatron_rl.weights.source import Delivery, WeightSource

_E4M3 = torch.float8_e4m3fn
_CHUNK = 1 << 25  # the elements that are in fp32 at a time
_LEAST = 1e-30  # a block below this counts as zero, since its factor could overflow


@dataclass(frozen=True, kw_only=True)
class FP8Weights:
    """Attributes:
    names: Of the matrices that the servers hold in FP8.
    block: The rows and columns that share a scale. The last blocks of a matrix may be smaller.
    powers_of_two: Whether the scales are rounded up to these, which a config calls `ue8m0`.
    """

    names: frozenset[str]
    block: tuple[int, int] = (128, 128)
    powers_of_two: bool = False

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(-(-size // edge) for size, edge in zip(shape, self.block, strict=True))

    def quantize(self, matrices: Sequence[Tensor], values: Tensor, scales: Tensor) -> None:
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


class QuantizedSource(WeightSource):
    """Another source's buckets, quantized on `device`. `shapes` stay those of the source, without the scales.

    The source's own buffers are then on `device` too, and only the smaller results are in the transport's memory.
    """

    def __init__(self, source: WeightSource, fp8: FP8Weights, device: torch.device) -> None:
        self._source, self._fp8, self._device = source, fp8, device
        self.shapes, self.rank, self.lora, self.scorer = source.shapes, source.rank, source.lora, source.scorer
        # Of the matrices before they are quantized. A rank may get no bucket, and a plain stream has no scorer.
        self._dtype: torch.dtype = getattr(torch, source.scorer.dtype) if source.scorer else _E4M3

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def lane(self, *, by_stage: bool) -> tuple[int, ...]:
        return self._source.lane(by_stage=by_stage)

    def together(self) -> Any:
        return self._source.together()

    def on_first_rank(self, function: Callable[[], Any]) -> Any:
        return self._source.on_first_rank(function)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        shapes = Counter(self.shapes[name] for name in self._fp8.names).items()
        saved = sum(count * math.prod(shape) for shape, count in shapes) * (self._dtype.itemsize - _E4M3.itemsize)
        scales = sum(count * math.prod(self._fp8.scales_shape(shape)) for shape, count in shapes)
        return self._source.nbytes - saved + scales * torch.float32.itemsize

    def buckets(self, delivery: Delivery, allocate: Callable[[int], Tensor], *, again: bool) -> Iterator[Bucket]:
        buffers = [torch.empty(0, dtype=torch.uint8)] * 2
        for number, bucket in enumerate(self._source.buckets(delivery, self._on_device, again=again)):
            if not bucket.layout.entries:
                yield bucket
                continue
            kept, groups, layout = self._plan(bucket.layout)
            if len(buffers[number % 2]) < layout.nbytes:
                buffers[number % 2] = allocate(layout.nbytes)
            buffer = buffers[number % 2][: layout.nbytes]
            self._fill(bucket, kept, groups, layout, buffer)
            yield bucket._replace(layout=layout, buffer=buffer)

    def _on_device(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _plan(self, given: Layout) -> tuple[list[Entry], list[list[Entry]], Layout]:
        """Return what stays as it is, the matrices by shape, and a layout in which those of a shape are neighbours."""
        kept = [entry for entry in given.entries if entry.name not in self._fp8.names]
        groups: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
        for entry in given.entries:
            if entry.name in self._fp8.names:
                groups[entry.shape, entry.dtype].append(entry)
        tensors = {entry.name: (entry.shape, entry.dtype) for entry in kept}
        for (shape, _), group in groups.items():
            tensors |= {entry.name: (shape, _E4M3) for entry in group}
            tensors |= {entry.name + FP8_SCALES: (self._fp8.scales_shape(shape), torch.float32) for entry in group}
        return kept, list(groups.values()), Layout(tensors)

    def _fill(self, bucket: Bucket, kept: list[Entry], groups: list[list[Entry]], layout: Layout, out: Tensor) -> None:
        buffer = out if out.device.type == self._device.type else self._on_device(len(out))
        tensors, places = bucket.layout.views(bucket.buffer), {entry.name: entry for entry in layout.entries}

        def stacked(name: str, count: int) -> Tensor:
            _, shape, dtype, start, end = places[name]
            return buffer[start : start + count * (end - start)].view(dtype).view(count, *shape)

        for entry in kept:
            stacked(entry.name, 1)[0].copy_(tensors[entry.name])
        for group in groups:
            self._dtype = group[0].dtype
            values, scales = (stacked(group[0].name + end, len(group)) for end in ("", FP8_SCALES))
            self._fp8.quantize([tensors[entry.name] for entry in group], values, scales)
        if buffer is not out:
            out.copy_(buffer)
        elif buffer.is_cuda:  # another process or thread reads the buffer next
            torch.cuda.current_stream(buffer.device).synchronize()
