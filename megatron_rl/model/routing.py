"""Replay, record and measure the choices of a model's MoE routers.

All state belongs to one pass over one model, and is gone when the pass ends. Replay fixes which experts a token goes
to. Their weights still come from the router, so it keeps its gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from torch import Tensor

from megatron_rl.model.model import Model
from megatron_rl.packing.pack import Pack
from megatron_rl.packing.plan import RankBatch
from megatron_rl.sample import narrow_integers


class RouterCounts(NamedTuple):
    """What the routers of all ranks did in one pass.

    Attributes:
        load: The tokens of each expert, `[layers, experts]`.
        mismatches: How often a router would have chosen otherwise than the routes that it replayed.
        aux_loss: The sum of the balance loss over the samples, if there is one.
    """

    load: np.ndarray
    mismatches: int
    aux_loss: float | None = None


class _Replay(RouterReplay):
    """Megatron's, kept out of its process-wide list. It also records the natural choice while it replays another."""

    def __init__(self) -> None:
        super().__init__()
        RouterReplay.global_router_replay_instances.remove(self)

    def get_replay_topk(
        self, scores: Tensor, topk: int, num_groups: Any, group_topk: Any, default: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        if self.router_replay_action == RouterReplayAction.REPLAY_FORWARD:
            self.record_indices(default(scores.detach(), topk, num_groups, group_topk)[1])
        return super().get_replay_topk(scores, topk, num_groups, group_topk, default)


class Routing:
    """The routers of one pass. It replays the samples' `routed_experts` if they have them.

    Args:
        keep: Remember the routes that were taken, for `routes`.
    """

    def __init__(self, model: Model, batch: RankBatch, *, keep: bool = False) -> None:
        self._model, self._batch, self._keep = model, batch, keep
        self._replaying = batch.summary.has_routes
        self._routers = [
            {layer.layer_number - 1: layer.mlp.router for layer in chunk.decoder.layers if hasattr(layer.mlp, "router")}
            for chunk in model.chunks
        ]
        self._load: dict[int, Tensor] = {}
        self._mismatches = torch.zeros((), dtype=torch.long, device=model.device.place)
        self._taken: dict[int, tuple[Pack, dict[int, Tensor]]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        routers = [router for chunk in self._routers for router in chunk.values()]
        for router in routers:
            router.router_replay = _Replay()
        try:
            yield
        finally:
            for router in routers:
                router.router_replay = None

    @contextmanager
    def forward(self, stage: int, number: int, pack: Pack) -> Iterator[None]:
        """Wrap the forward pass of micro-batch `number` through this rank's chunk `stage`."""
        replays = {layer: router.router_replay for layer, router in self._routers[stage].items()}
        if replays and self._replaying:
            samples = [self._batch[at] for at in self._batch.micro_batches[number]]
            held = slice(min(replays), max(replays) + 1)  # a pipeline stage copies no other layer's routes
            filler = self._filler(len(pack.key_order))[:, held]
            routes = self._model.own(pack.cut([sample.routed_experts[:, held] for sample in samples], filler))
            targets = self._model.device.take(routes[:, [layer - held.start for layer in replays]]).long()
            for replay, target in zip(replays.values(), targets.unbind(1), strict=True):
                replay.set_target_indices(target)
        for replay in replays.values():
            replay.set_router_replay_action(
                RouterReplayAction.REPLAY_FORWARD if self._replaying else RouterReplayAction.RECORD
            )
        yield
        if self._keep:
            self._taken.setdefault(number, (pack, {}))
        real = self._model.device.take(self._model.own(pack.real))
        for layer, replay in replays.items():
            # Recomputation then takes its own micro-batch's routes from a queue, or routes naturally again.
            replay.set_router_replay_action(RouterReplayAction.REPLAY_BACKWARD if self._replaying else None)
            taken = natural = replay.get_recorded_indices()
            if self._replaying:
                taken = replay.target_topk_idx
                self._mismatches += ((natural.sort(1).values != taken.sort(1).values).any(1) & real).sum()
                if self._model.config.model.recompute == "none" or not torch.is_grad_enabled():
                    replay.clear_indices()  # nothing would ever drain the queue
            load = self._load.setdefault(layer, taken.new_zeros(self._model.family.experts))
            load.index_add_(0, taken.flatten(), real.long().repeat_interleave(taken.shape[1]))
            if self._keep:
                self._taken[number][1][layer] = taken.short()

    def counts(self) -> RouterCounts:
        """A collective."""
        family = self._model.family
        counts = torch.zeros(
            (len(family.sparse_layers), family.experts), dtype=torch.long, device=self._mismatches.device
        )
        for layer, load in self._load.items():
            counts[layer] = load
        dist.all_reduce(counts)
        dist.all_reduce(self._mismatches)
        return RouterCounts(counts.cpu().numpy(), int(self._mismatches) if self._replaying else 0)

    def routes(self) -> list[Tensor]:
        """Return each sample's routes as `routed_experts` holds them. A collective."""
        results: dict[int, Tensor] = {}
        for number, members in enumerate(self._batch.micro_batches):
            pack, layers = self._taken[number]
            whole = self._model.device.take(torch.zeros(self._filler(len(pack.key_order)).shape, dtype=torch.int32))
            for layer, taken in layers.items():
                whole[self._model.device.take(self._model.own(pack.places)), layer] = taken.int()
            for group in (mpu.get_tensor_and_context_parallel_group(), mpu.get_pipeline_model_parallel_group()):
                dist.all_reduce(whole, group=group)
            for at, routes in zip(members, pack.uncut(whole.cpu()), strict=True):
                results[at] = narrow_integers(routes)
        return [
            results[at] if at in results else self._filler(len(sample.prompt) + len(sample.response) - 1).contiguous()
            for at, sample in enumerate(self._batch)
        ]

    def _filler(self, tokens: int) -> Tensor:
        family = self._model.family
        return filler_routes(tokens, len(family.sparse_layers), family.top_k, family.experts)


def filler_routes(tokens: int, layers: int, top_k: int, experts: int) -> Tensor:
    """Routes for padding: distinct within a token, or the all-to-all breaks, and spread over all the experts."""
    routes = narrow_integers(torch.arange(experts))[torch.arange(tokens * top_k) % experts]
    return routes.view(tokens, 1, top_k).expand(-1, layers, -1)
