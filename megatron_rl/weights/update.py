"""What `update_weights` does on the caller's side, and what it asks of the ranks when the engine is a served one."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from megatron_rl.config import Section
from megatron_rl.errors import InputError
from megatron_rl.weights.checks import Probe
from megatron_rl.weights.server import Seconds, Server


class SyncOptions(Section):
    transport: Literal["auto", "process_group", "shared_memory", "http", "disk"] = "auto"
    """How the weights travel."""
    bucket_bytes: int | None = Field(default=None, gt=0, le=1 << 40)
    """The most that travels at a time. A tensor that is larger goes alone."""
    folder: Path | None = None
    """For `disk`: a folder of this engine's own, which the ranks and the servers see under the same path."""
    verify: Literal["all", "logprobs", "none"] = "all"
    """What a server must prove at its first update: that every tensor was written, and that it scores as we do."""
    timeout: Seconds = 1200.0
    """Seconds to wait for one reply."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """Attributes:
    shapes: The tensors that the servers' model takes.
    model_folder: Holds that model's config.json.
    can_score: False while the servers have memory for their weights alone.
    """

    servers: list[Server]
    options: SyncOptions
    shapes: Mapping[str, tuple[int, ...]]
    model_folder: Path
    adapter_only: bool
    can_score: bool


@dataclass(frozen=True, kw_only=True)
class Report:
    """Attributes:
    urls: The servers that now hold `version`. The others did not answer.
    adapter: The name to ask them for, if they hold the adapter apart from the base.
    probe: What the servers have yet to prove, if they could not score.
    """

    version: int
    urls: list[str]
    adapter: str | None
    sent_bytes: int
    probe: Probe | None = None


class ServedEngine(ABC):
    """An engine whose weights go from the ranks straight to its servers."""

    @abstractmethod
    def _update(self, sync: Callable[[Request], Report], adapter_only: bool) -> Report:
        """Hold back generation, and call `sync`."""


def update_engine(workers: Any, engine: Any, adapter_only: bool) -> dict[str, float]:
    started, metrics = time.perf_counter(), {}
    if isinstance(engine, ServedEngine):
        report = engine._update(workers._sync_servers, adapter_only)
        metrics = {"sync/bytes": float(report.sent_bytes), "sync/replicas": float(len(report.urls))}
    elif adapter_only:
        raise InputError(f"{type(engine).__name__} takes only merged weights. Leave out adapter_only.")
    else:
        with closing(workers.export_weights()) as buckets:
            engine.load_weights(buckets, version=workers.weight_version)
    with suppress(AttributeError):  # a user's engine may be frozen, and then has no default that could be changed
        engine.temperature = workers.config.temperature
    return {"sync/seconds": time.perf_counter() - started, **metrics}
