"""The two ways in which a rollout engine takes weights: as a stream, or from a sender that runs on the ranks.

Control goes one way. The worker calls the engine and the sender, and neither calls back. A sender lives for one update.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from megatron_rl.weights.connections import Connections
from megatron_rl.weights.source import WeightSource

RETRY_SECONDS = 60.0  # how long requests wait for the next update to start, if one has interrupted them and failed


class WeightLoader(Protocol):
    def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], *, version: int) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Report:
    """`urls` are the servers that took the update. A sender's subclass adds what its engine must learn."""

    urls: list[str]
    sent_bytes: int
    metrics: dict[str, float] = field(default_factory=dict)


class WeightSender(Protocol):
    def send(self, source: WeightSource, connections: Connections, version: int) -> Report:
        """Runs on every rank, in a pickled copy of rank 0's sender. All end with the same report or the same error.

        An `InputError` means that no server was touched.
        """


class WeightReceiver(ABC):
    @abstractmethod
    def begin_update(self, *, adapter_only: bool) -> WeightSender:
        """Hold back generation until `end_update`. Internal."""

    @abstractmethod
    def end_update(self, outcome: Report | BaseException) -> None:
        """Record what the sender returned or raised, and admit requests again. Internal."""


class Interruptible(ABC):
    """An engine whose requests can go on under new weights."""

    @abstractmethod
    def _held(self, interrupt: bool) -> AbstractContextManager[None]:
        """Keep other threads from generating. Their running requests end first, or with `interrupt` go on after."""


def run_update(engine: WeightReceiver, send: Callable[[WeightSender], Report], *, adapter_only: bool) -> Report:
    sender = engine.begin_update(adapter_only=adapter_only)
    try:
        report = send(sender)
    except BaseException as error:
        engine.end_update(error)
        raise
    engine.end_update(report)
    return report
