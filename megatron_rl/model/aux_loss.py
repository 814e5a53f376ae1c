"""DeepSeek-V3's sequence-wise balance loss. Megatron's own is taken over a micro-batch, so the packing would change it.

For a sequence of T tokens, f is each expert's share of the choices times the number of experts, and P is its mean
normalized score. The loss is the sum of f x P over experts and layers. Only P has a gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor

from megatron_rl.model.model import Model
from megatron_rl.packing.pack import Pack
from megatron_rl.packing.plan import RankBatch
from megatron_rl.patching import patched


class _Parts(NamedTuple):
    """A part is a run of a pack's tokens that belong to the same samples. Padding belongs to none."""

    total: int
    of_token: Tensor  # for each token that this rank's routers see
    pairs: Tensor  # [2, pairs]: a sample, and one of its parts
    factors: Tensor  # each sample's weight over its length squared


class _AddLoss(torch.autograd.Function):
    """Passes `carrier` on, and in the backward pass acts as if `coef * loss` had been added to the objective."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, coef: float) -> Tensor:
        ctx.coef = coef
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_full((), ctx.coef, dtype=torch.float32), None


class AuxLoss:
    """For one pass. A sample weighs as much as it does in the loss's denominator."""

    def __init__(self, model: Model, batch: RankBatch) -> None:
        self._model, self._per_token = model, batch.loss is not None and batch.loss.reduction == "token_mean"
        self._parts: dict[int, _Parts] = {}
        self._total = torch.zeros((), dtype=torch.float64, device=model.device.place)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for layer in (layer for chunk in self._model.chunks for layer in chunk.decoder.layers):
                if router := getattr(layer.mlp, "router", None):
                    undo.enter_context(layer.register_forward_pre_hook(self._note_pack, with_kwargs=True))
                    undo.enter_context(patched(router, routing=partial(self._route, router.routing)))
            yield

    def total(self) -> float:
        """Return the weighted sum over all samples, without the coefficient. A collective."""
        dist.all_reduce(self._total)
        return float(self._total)

    def _note_pack(self, layer: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        pack = kwargs["packed_seq_params"].pack  # under recomputation too, it is the layer's own micro-batch
        if id(pack) not in self._parts:
            self._parts[id(pack)] = self._find_parts(pack)
        self._current = self._parts[id(pack)]

    def _find_parts(self, pack: Pack) -> _Parts:
        edges = sorted({edge for history in pack.histories for run in history for edge in (run.start, run.stop)})
        after = {edge: part for part, edge in enumerate(edges, 1)}
        pairs: list[tuple[int, int]] = []
        factors = []
        for sample, (history, trained) in enumerate(zip(pack.histories, pack.lengths, strict=True)):
            pairs += [(sample, part) for run in history for part in range(after[run.start], after[run.stop])]
            factors.append((trained if self._per_token else 1) / sum(run.stop - run.start for run in history) ** 2)
        of_token = torch.bucketize(self._model.own(pack.places), torch.tensor(edges).long(), right=True)
        found = of_token, torch.tensor(pairs).long().view(-1, 2).T, torch.tensor(factors)
        return _Parts(len(edges) + 1, *map(self._model.device.take, found))

    def _route(self, route: Callable[..., Any], logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        weights, chosen = route(logits, *args, **kwargs)
        model, parts, logits = self._model, self._current, logits.view(chosen.shape)
        if model.megatron_config.moe_router_score_function == "sigmoid":
            logits = torch.nn.functional.logsigmoid(logits)
        counts = logits.new_zeros((parts.total, chosen.shape[1]))
        dist.all_reduce(
            counts.index_add_(0, parts.of_token, chosen.float()), group=mpu.get_tensor_and_context_parallel_group()
        )
        sample, part = parts.pairs
        by_sample = counts.new_zeros((len(parts.factors), chosen.shape[1])).index_add_(0, sample, counts[part])
        slopes = by_sample * parts.factors[:, None] * (model.family.experts / model.family.top_k)
        by_part = torch.zeros_like(counts).index_add_(0, part, slopes[sample])
        loss = (by_part[parts.of_token] * logits.softmax(1)).sum()
        if torch.is_grad_enabled():  # once for each layer and micro-batch, recomputed or not
            self._total += loss.detach()
        return _AddLoss.apply(weights, loss, model.config.moe.aux_loss_coef), chosen
