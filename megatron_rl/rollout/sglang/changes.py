"""The weights' changes since the last update, as a source of buckets.

Each rank first compares its share of the baseline, on its device, and keeps the result on the host. Only these results
then travel to the ranks that send. Every tensor is in the update, as a delta or whole, and never as more than its size.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from megatron_rl.bridges.pieces import Piece
from megatron_rl.compat.sglang.delta.encoding import SUFFIX, Difference, checksum
from megatron_rl.weights.baseline import Baseline, own_buckets
from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.exchange import Exchange, Sources
from megatron_rl.weights.export import plan_shared_buckets
from megatron_rl.weights.source import Delivery, ShardedSource, WeightSource
from megatron_rl.weights.stages import Stage

_WORTHWHILE = 0.5  # the largest share of the whole bytes at which a tensor, or an update, goes as a delta
_MOST_GAIN = 8  # a bucket stands for at most this many whole ones, since a model's loader may hold all that it is given


class _Record(NamedTuple):
    """What all ranks know of a tensor. The last three fields say how it travels."""

    name: str
    nbytes: int
    checksum: int
    sent_name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Part(NamedTuple):
    """The tensors of one of an owner's buckets that go to the same ranks. So a matrix stays with its scales."""

    owner: int
    receivers: tuple[int, ...]
    layout: Layout
    cost: int


class Changes(WeightSource):
    """Building one is a collective, which also makes the source's weights the new `baseline`.

    Args:
        whole: The tensors that must not go as deltas. None if no server could take any.

    Attributes:
        name: Of the new baseline.
        sizes: The bytes of each whole tensor, after the `stages`.
        checksums: Of those tensors.
    """

    def __init__(
        self,
        source: ShardedSource,
        baseline: Baseline,
        stages: Sequence[Stage],
        bucket_bytes: int,
        whole: Set[str] | None,
    ) -> None:
        self._source, self._device = source, source.exporter.device
        self.rank, self.shapes = source.rank, source.shapes
        self.lane, self.together = source.lane, source.together  # type: ignore[method-assign]
        self.on_first_rank, self.gather = source.on_first_rank, source.gather  # type: ignore[method-assign]
        self._own: dict[str, Tensor] = {}
        earlier, own = baseline.buckets, []
        baseline.name, baseline.buckets = None, {}
        for bucket in own_buckets(source, bucket_bytes):
            for stage in stages:
                bucket = stage(bucket, self._new_bucket)
            if (copy := earlier.pop(key := tuple(bucket.layout.entries), None)) is None:
                earlier.clear()  # the buckets are cut anew, and there may be no room for two copies
            baseline.buckets[key] = torch.empty_like(bucket.buffer, device="cpu") if copy is None else copy
            own.append(self._compare(bucket, baseline.buckets[key], None if copy is None else whole))
        names, self._records = zip(*source.gather((uuid.uuid4().hex, own)), strict=True)
        baseline.name = self.name = names[0]
        records = [record for buckets in self._records for bucket in buckets for record in bucket]
        self.sizes = {record.name: record.nbytes for record in records}
        self.checksums = {record.name: record.checksum for record in records}
        self.nbytes = _layout(records).nbytes

    @property
    def is_sparse(self) -> bool:
        return self.nbytes <= _WORTHWHILE * sum(self.sizes.values())

    def _new_bucket(self, layout: Layout) -> Bucket:
        return Bucket(layout, torch.empty(layout.nbytes, dtype=torch.uint8, device=self._device))

    def _compare(self, bucket: Bucket, copy: Tensor, whole: Set[str] | None) -> list[_Record]:
        """Encode a bucket against its `copy`, and update that. The host waits four times, for any number of tensors."""
        tensors = bucket.layout.views(bucket.buffer)
        differences = {} if whole is None else _differences(bucket.layout.views(copy.to(self._device)), tensors, whole)
        sums = torch.stack([checksum(tensor, 0, tensor.stride()) for tensor in tensors.values()])
        numbers = iter(torch.cat([sums, *(one.counts for one in differences.values())]).tolist())
        checksums = {name: next(numbers) for name in tensors}
        counts = {name: [next(numbers) for _ in range(len(one.counts))] for name, one in differences.items()}
        sizes = {name: one.nbytes(counts[name]) for name, one in differences.items()}
        sparse = {name: size for name, size in sizes.items() if size <= _WORTHWHILE * tensors[name].nbytes}
        deltas = self._new_bucket(Layout({name: ((size,), torch.uint8) for name, size in sparse.items()}))
        for name, delta in deltas.layout.views(deltas.buffer).items():
            differences[name].encode(counts[name], delta)
        sent = bucket.layout.views(copy.copy_(bucket.buffer)) | deltas.layout.views(deltas.buffer.cpu())
        records = []
        for name, tensor in sent.items():
            self._own[sent_name := name + SUFFIX if name in sparse else name] = tensor
            records.append(
                _Record(name, tensors[name].nbytes, checksums[name], sent_name, tuple(tensor.shape), tensor.dtype)
            )
        return records

    def buckets(self, delivery: Delivery, allocate: Callable[[int], Tensor], *, again: bool) -> Iterator[Bucket]:
        parts = dict(self._parts(delivery))
        loads = {key: dict.fromkeys((*part.receivers, part.owner), part.cost) for key, part in parts.items()}
        steps = [{key: parts[key] for key in keys} for keys in plan_shared_buckets(loads, delivery.bucket_bytes)]
        layouts = [self._wanted(step) for step in steps]
        largest = (max((layout.nbytes for layout in layouts[turn::2]), default=0) for turn in (0, 1))
        buffers = [allocate(size) if size else torch.empty(0, dtype=torch.uint8) for size in largest]
        sources = Sources(delivery.receivers, self._source.exporter.nodes)
        sources_for = cache(sources.only)
        for number, (step, layout) in enumerate(zip(steps, layouts, strict=True)):
            bucket = Bucket(layout, buffers[number % 2][: layout.nbytes])
            pieces = {_as_piece(key, part): part for key, part in step.items()}
            apart = {piece: sources_for(part.receivers) for piece, part in pieces.items()}
            exchange = Exchange({piece: [part.owner] for piece, part in pieces.items()}, sources, apart)
            tensors = {entry.name: bucket.buffer[entry.start : entry.end] for entry in layout.entries}
            for piece, packed in exchange.run(lambda piece: self._pack(parts[piece.name].layout), self._device):
                for entry in pieces[piece].layout.entries:
                    tensors[entry.name].copy_(packed[entry.start : entry.end])
            if self._device.type == "cuda":  # another process or thread reads the buffer next
                torch.cuda.current_stream(self._device).synchronize()
            yield bucket

    def _parts(self, delivery: Delivery) -> Iterator[tuple[str, _Part]]:
        """The owners take turns, so that a bucket comes over many links."""
        places = sorted((turn, owner) for owner in delivery.lane for turn in range(len(self._records[owner])))
        for turn, owner in places:
            by_receivers: dict[tuple[int, ...], list[_Record]] = defaultdict(list)
            for record in self._records[owner][turn]:
                by_receivers[delivery.receivers_of(record.name)].append(record)
            for receivers, records in by_receivers.items():
                layout = _layout(records)
                cost = max(layout.nbytes, sum(record.nbytes for record in records) // _MOST_GAIN)
                yield records[0].name, _Part(owner, receivers, layout, cost)

    def _wanted(self, parts: Mapping[str, _Part]) -> Layout:
        entries = (entry for part in parts.values() if self.rank in part.receivers for entry in part.layout.entries)
        return Layout({entry.name: (entry.shape, entry.dtype) for entry in entries})

    def _pack(self, layout: Layout) -> Tensor:
        return torch.cat([self._own[entry.name].view(-1).view(torch.uint8) for entry in layout.entries])


def _differences(old: Mapping[str, Tensor], new: Mapping[str, Tensor], whole: Set[str]) -> dict[str, Difference]:
    return {name: Difference(old[name], tensor) for name, tensor in new.items() if name not in whole}


def _layout(records: Sequence[_Record]) -> Layout:
    return Layout({record.sent_name: (record.shape, record.dtype) for record in records})


def _as_piece(name: str, part: _Part) -> Piece:
    """An exchange reads only its shape and dtype."""
    return Piece(name, None, None, 0, 1, (part.layout.nbytes,), torch.uint8, rule=cast(Any, None))
