"""Running totals of metrics, which merge exactly across micro-batches, ranks and calls.

They hold no autograd graph, and stay on the device until `on_host`. A name that only some ranks report is fine.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.losses.base import Metric
from megatron_rl.losses.batch import LossBatch
from megatron_rl.packing.plan import Summary


class _Total(NamedTuple):
    reduce: str
    value: Any  # a scalar tensor, or after on_host a float
    weight: int


class Totals:
    def __init__(self) -> None:
        self._totals: dict[str, _Total] = {}
        self._expert_load = np.zeros((1, 1), dtype=np.int64)

    @classmethod
    def of_call(cls, summary: Summary, denominator: int) -> "Totals":
        """Start from what is known before the call runs. Skipped samples count in the loss's denominator."""
        totals = cls()
        totals._totals = {
            "loss": _Total("mean", 0.0, denominator),
            "tokens/trained": _Total("sum", summary.trained_tokens, 0),
            "tokens/computed": _Total("sum", 0, 0),
            "samples/skipped": _Total("sum", summary.skipped_samples, 0),
        }
        return totals

    @property
    def denominator(self) -> int:
        return self._totals["loss"].weight

    def add_loss(self, total: Tensor) -> None:
        self._add("loss", _Total("mean", total.detach().double(), 0))

    def add_share(self, name: str, count: float, out_of: int) -> None:
        self._add(name, _Total("mean", count, out_of))

    def add_expert_load(self, tokens: np.ndarray) -> None:
        """`tokens` is `[layers, experts]`."""
        self._expert_load = self._expert_load + tokens

    def add(self, name: str, metric: Metric, batch: LossBatch) -> None:
        values = torch.as_tensor(metric.values).detach().double()
        tokens, sequences = len(batch.sequence_ids), len(batch.lengths)
        if metric.reduce in ("sum", "max", "min"):
            if values.numel():
                self._add(name, _Total(metric.reduce, getattr(values, metric.reduce)(), 0))
            return
        if metric.reduce == "sequence_mean" and values.shape == (tokens,):
            values = batch.per_sequence(batch.sequence_mean(values))
        if not values.ndim:  # taken as this micro-batch's own mean
            values = values.expand(tokens if metric.reduce == "mean" else sequences)
        self._add(name, _Total("mean", values.sum(), values.numel()))

    def on_host(self) -> "Totals":
        self._totals = {name: total._replace(value=float(total.value)) for name, total in self._totals.items()}
        return self

    def merge(self, other: "Totals") -> None:
        for name, total in other._totals.items():
            self._add(name, total)
        self.add_expert_load(other._expert_load)

    def result(self) -> dict[str, float]:
        load = self._expert_load[self._expert_load.any(1)]
        busiest = {"routing/max_load": float((load.max(1) / load.mean(1)).max())} if len(load) else {}
        return busiest | {
            name: float(total.value / max(total.weight, 1) if total.reduce == "mean" else total.value)
            for name, total in self._totals.items()
        }

    def reductions(self) -> dict[str, tuple[str, float]]:
        """Return how each metric of `result` was reduced, with the count that a mean is over."""
        busiest = {"routing/max_load": ("max", 0.0)} if self._expert_load.any() else {}
        return busiest | {name: (total.reduce, float(total.weight)) for name, total in self._totals.items()}

    def _add(self, name: str, new: _Total) -> None:
        if (old := self._totals.get(name)) is None:
            self._totals[name] = new
        elif old.reduce != new.reduce:
            raise InputError(f"The metric {name!r} is reduced both by {old.reduce} and by {new.reduce}.")
        elif new.reduce in ("max", "min"):  # unlike Python's max, these keep a NaN
            library = torch if isinstance(new.value, Tensor) else np
            extreme = library.maximum if new.reduce == "max" else library.minimum
            self._totals[name] = new._replace(value=extreme(old.value, new.value))
        else:
            self._totals[name] = _Total(new.reduce, old.value + new.value, old.weight + new.weight)
