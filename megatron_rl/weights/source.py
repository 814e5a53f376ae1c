"""What a weight sender reads: the shapes, buckets and log-probs of the model in training."""

import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import IO, TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.served_experts import expert_of
from megatron_rl.errors import InputError
from megatron_rl.ranks import ParallelInfo, gather, on_first_rank, together
from megatron_rl.weights.bucket import Bucket, Layout, Share
from megatron_rl.weights.exchange import Exchange, Sources, piece_bytes
from megatron_rl.weights.export import Exporter, plan_buckets, plan_shared_buckets

if TYPE_CHECKING:
    from megatron_rl.bridges.peft_targets import PeftTargets

T = TypeVar("T")
Shapes = Mapping[str, tuple[int, ...]]


class Delivery(NamedTuple):
    """Attributes:
    lane: The ranks that work together. They bring the units whose first holder is among them.
    receivers: Those of them that get buckets.
    shares: The share of each receiver, unless all get every tensor.
    """

    lane: tuple[int, ...]
    receivers: tuple[int, ...]
    bucket_bytes: int
    shares: tuple[Share, ...] = ()

    def receivers_of(self, name: str) -> tuple[int, ...]:
        """Return the ranks that need a tensor."""
        if not self.shares or (expert := expert_of(name)) is None:
            return self.receivers
        pairs = zip(self.receivers, self.shares, strict=True)
        return tuple(rank for rank, share in pairs if share is None or expert in share)


class Lora(NamedTuple):
    """A LoRA adapter. `factors` is a collective, and gives rank 0 the tensors under peft's names."""

    peft: "PeftTargets"
    factors: Callable[[], dict[str, Tensor]]


class Scorer(NamedTuple):
    """`logprobs` is a collective, from token ids to the log-probs of all but the first, at temperature 1."""

    logprobs: Callable[[list[int]], Tensor]
    max_tokens: int
    dtype: str


class WeightSource(ABC):
    """The defaults are those of one process that holds no model.

    Attributes:
        shapes: Of the tensors in the buckets, by their Hugging Face names.
        nbytes: Of all the weights, once their buckets have been read.
        lora: The adapter, which the buckets have merged in.
    """

    shapes: Shapes
    nbytes: int
    rank = 0
    lora: Lora | None = None
    scorer: Scorer | None = None

    @abstractmethod
    def buckets(self, delivery: Delivery, allocate: Callable[[int], Tensor], *, again: bool) -> Iterator[Bucket]:
        """Every rank of the lane must run it to its end. A bucket is empty on a rank that needs none of its tensors.

        A bucket stays intact while the next one is made. With `again`, the buckets may be asked for a second time.
        """

    def lane(self, *, by_stage: bool) -> tuple[int, ...]:
        """Return the ranks of this one's pipeline stage, or else all."""
        return (0,)

    def together(self) -> AbstractContextManager[None]:
        """If the block raises on any of the source's ranks, raise on all."""
        return nullcontext()

    def on_first_rank(self, function: Callable[[], T]) -> T:
        """Call it on the source's first rank alone, and give every rank its result or its error."""
        return function()

    def gather(self, value: T) -> list[T]:
        """Return the `value` of each of the source's ranks."""
        return [value]


class Gathering:
    """How this rank takes part in one bucket. Its `layout` is empty if it only sends."""

    def __init__(self, exchange: Exchange, converter: Converter) -> None:
        self._exchange, wanted = exchange, exchange.wanted
        self._placements = {piece: converter.placements(piece) for piece in wanted}
        self.layout = Layout({name: (shape, p.dtype) for p in wanted for name, shape in converter.hf_shapes(p).items()})

    def fill(self, buffer: Tensor, exporter: Exporter) -> Bucket:
        tensors = self.layout.views(buffer := buffer[: self.layout.nbytes])
        for piece, part in self._exchange.run(exporter.read, exporter.device):
            for placement in self._placements[piece]:
                placement.copy(part, tensors)
        return Bucket(self.layout, buffer)


class ShardedSource(WeightSource):
    """The ranks' shards. Each piece is written straight into the buffer that a transport sends.

    A rank holds two buffers, and at most one more bucket of pieces on their way in or out. Updates share a plan.
    """

    together, on_first_rank, gather = staticmethod(together), staticmethod(on_first_rank), staticmethod(gather)

    def __init__(
        self,
        exporter: Exporter,
        converter: Converter,
        ranks: Sequence[ParallelInfo],
        lora: Lora | None,
        scorer: Scorer,
    ) -> None:
        self.exporter, self.converter, self._ranks = exporter, converter, ranks
        self.rank, self.lora, self.scorer = dist.get_rank(), lora, scorer
        pieces = (piece for unit in exporter.holders.values() for piece in unit)
        self.shapes = {name: tuple(shape) for piece in pieces for name, shape in converter.hf_shapes(piece).items()}
        self.nbytes = sum(map(exporter.unit_bytes, exporter.holders))
        self._plans: dict[Delivery, list[Gathering]] = {}

    def lane(self, *, by_stage: bool) -> tuple[int, ...]:
        stage = self._ranks[self.rank].pp_rank
        return tuple(info.rank for info in self._ranks if info.pp_rank == stage or not by_stage)

    def buckets(self, delivery: Delivery, allocate: Callable[[int], Tensor], *, again: bool) -> Iterator[Bucket]:
        if delivery not in self._plans:
            self._plans = {delivery: list(self._plan(delivery))}
        steps = self._plans[delivery]
        sizes = [step.layout.nbytes for step in steps]
        largest = (max(sizes[turn::2], default=0) for turn in (0, 1))
        buffers = [allocate(size) if size else torch.empty(0, dtype=torch.uint8) for size in largest]
        for number, step in enumerate(steps):
            bucket = step.fill(buffers[number % 2], self.exporter)
            if (device := self.exporter.device).type == "cuda":  # another process or thread reads the buffer next
                torch.cuda.current_stream(device).synchronize()
            yield bucket

    def _plan(self, delivery: Delivery) -> Iterator[Gathering]:
        exporter, lane = self.exporter, set(delivery.lane)
        sources = Sources(delivery.receivers, exporter.nodes)
        turns: Counter[int] = Counter()
        order: dict[str, int] = {}
        for unit, pieces in exporter.holders.items():
            if (first := next(iter(pieces.values()))[0]) in lane:
                order[unit] = turns[first] = turns[first] + 1
        # The holders take turns, so that the experts of a bucket come over many links and not over one.
        receivers = {unit: delivery.receivers_of(unit) for unit in sorted(order, key=order.__getitem__)}
        if delivery.shares:
            loads = {unit: self._load(unit, ranks) for unit, ranks in receivers.items()}
            buckets = plan_shared_buckets(loads, delivery.bucket_bytes)
        else:
            buckets = plan_buckets({unit: exporter.unit_bytes(unit) for unit in receivers}, delivery.bucket_bytes)
        sources_for = cache(sources.only)
        for units in buckets:
            held = (pair for unit in units for pair in exporter.holders[unit].items())
            holders = {piece: [rank for rank in ranks if rank in lane] for piece, ranks in held}
            apart = {piece: sources_for(receivers[unit]) for unit in units for piece in exporter.holders[unit]}
            yield Gathering(Exchange(holders, sources, apart), self.converter)

    def _load(self, unit: str, receivers: Sequence[int]) -> Counter[int]:
        """Return the most bytes that a unit takes on each rank that gets it or may have to send a piece of it."""
        load: Counter[int] = Counter()
        for piece, holders in self.exporter.holders[unit].items():
            load.update(
                dict.fromkeys(
                    receivers if set(receivers) <= set(holders) else {*receivers, *holders}, piece_bytes(piece)
                )
            )
        return load


class StreamSource(WeightSource):
    """A plain stream of tensors, in this process alone.

    A whole model need not fit in memory, so a stream that may be needed twice is kept in a file.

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


def check_shapes(ours: Mapping[str, Sequence[int]], theirs: Mapping[str, Sequence[int]], *, whole: bool) -> None:
    if ours == theirs:  # far quicker, for a MoE's thousands of tensors
        return
    for name in [*ours, *theirs] if whole else ours:
        sent, taken = (list(side[name]) if name in side else "no such tensor" for side in (ours, theirs))
        if sent != taken:
            raise InputError(f"The server runs another model. For {name} it has {taken}, and the update has {sent}.")
