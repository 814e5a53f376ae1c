"""The ranks' shards as a weight source. Each piece is written straight into the buffer that a transport sends.

A rank holds two buffers, and at most one more bucket of pieces on their way in or out. Updates share a plan.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.fusion import Placement
from megatron_rl.bridges.pieces import Piece
from megatron_rl.ranks import ParallelInfo, on_first_rank, together
from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.exchange import Exchange, Sources
from megatron_rl.weights.export import Exporter, plan_buckets
from megatron_rl.weights.source import Delivery, Lora, Scorer, WeightSource


class _Step(NamedTuple):
    exchange: Exchange
    layout: Layout
    placements: dict[Piece, list[Placement]]


class ShardedSource(WeightSource):
    together, on_first_rank = staticmethod(together), staticmethod(on_first_rank)

    def __init__(
        self,
        exporter: Exporter,
        converter: Converter,
        ranks: Sequence[ParallelInfo],
        lora: Lora | None,
        scorer: Scorer,
    ) -> None:
        self._exporter, self._converter, self._ranks = exporter, converter, ranks
        self.rank, self.lora, self.scorer = dist.get_rank(), lora, scorer
        pieces = (piece for unit in exporter.holders.values() for piece in unit)
        self.shapes = {name: tuple(shape) for piece in pieces for name, shape in converter.hf_shapes(piece).items()}
        self.nbytes = sum(map(exporter.unit_bytes, exporter.holders))
        self._plans: dict[Delivery, list[_Step]] = {}

    def lane(self, *, by_stage: bool) -> tuple[int, ...]:
        stage = self._ranks[self.rank].pp_rank
        return tuple(info.rank for info in self._ranks if info.pp_rank == stage or not by_stage)

    def buckets(self, delivery: Delivery, allocate: Callable[[int], Tensor], *, again: bool) -> Iterator[Bucket]:
        if delivery not in self._plans:
            self._plans = {delivery: list(self._plan(delivery))}
        steps = self._plans[delivery]
        sizes = [step.layout.nbytes for step in steps]
        buffers = [allocate(size) for turn in (0, 1) if (size := max(sizes[turn::2], default=0))]
        for number, step in enumerate(steps):
            buffer = buffers[number % 2][: step.layout.nbytes] if buffers else torch.empty(0, dtype=torch.uint8)
            self._fill(step, step.layout.views(buffer))
            yield Bucket(step.layout, buffer)

    def _plan(self, delivery: Delivery) -> Iterator[_Step]:
        exporter, converter, lane = self._exporter, self._converter, set(delivery.lane)
        sources = Sources(delivery.receivers, exporter.nodes)
        turns: Counter[int] = Counter()
        order: dict[str, int] = {}
        for unit, pieces in exporter.holders.items():
            if (first := next(iter(pieces.values()))[0]) in lane:
                order[unit] = turns[first] = turns[first] + 1
        # The holders take turns, so that the experts of a bucket come over many links and not over one.
        sizes = {unit: exporter.unit_bytes(unit) for unit in sorted(order, key=order.__getitem__)}
        for units in plan_buckets(sizes, delivery.bucket_bytes):
            held = (pair for unit in units for pair in exporter.holders[unit].items())
            exchange = Exchange({piece: [rank for rank in ranks if rank in lane] for piece, ranks in held}, sources)
            wanted = exchange.wanted
            shapes = {name: (shape, p.dtype) for p in wanted for name, shape in converter.hf_shapes(p).items()}
            yield _Step(exchange, Layout(shapes), {piece: converter.placements(piece) for piece in wanted})

    def _fill(self, step: _Step, tensors: dict[str, Tensor]) -> None:
        device = self._exporter.device
        for piece, part in step.exchange.run(self._exporter.read, device):
            for placement in step.placements[piece]:
                placement.copy(part, tensors)
        if device.type == "cuda":  # another process or thread reads the buffer next
            torch.cuda.current_stream(device).synchronize()
