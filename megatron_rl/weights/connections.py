"""What a rank keeps between weight updates: what it has sent, and the transports through which it pushes buckets."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from megatron_rl.errors import RolloutError
from megatron_rl.weights.export import BUCKET_BYTES
from megatron_rl.weights.source import Delivery, WeightSource
from megatron_rl.weights.transports import TRANSPORTS, choose_transport
from megatron_rl.weights.transports.base import Transport, Wait
from megatron_rl.weights.update import Endpoint, Request, each

T = TypeVar("T")
# A GPU's allocator keeps its memory. On a CPU both ends pay for each new page, so there smaller buckets are faster.
CPU_BUCKET_BYTES = 64 << 20


class History:
    """What earlier updates left on each server, by URL. An engine and a worker each keep one, as either may be new.

    Attributes:
        versions: Of the last update, or None if that did not succeed.
        adapters: The names of those that may be loaded.
        merged: The servers whose base may have an adapter merged into it.
    """

    def __init__(self) -> None:
        self.versions: dict[str, str | None] = {}
        self.adapters: dict[str, set[str]] = defaultdict(set)
        self.merged: set[str] = set()

    def record(self, urls: Sequence[str], version: int | None, adapter: str | None, *, is_merged: bool) -> None:
        """With no `version`, any part of the update may have arrived, and earlier adapters may still be there."""
        for url in urls:
            self.versions[url] = None if version is None else str(version)
            earlier = self.adapters[url] if version is None else set()
            self.adapters[url] = earlier | {adapter} if adapter else earlier
        self.merged.update(urls if is_merged else ())


class Connections:
    """`only` names a transport that takes the place of whichever one a request asks for."""

    def __init__(self, device: torch.device, history: History, only: str | None = None) -> None:
        self._device, self.history, self._only = device, history, only
        self._transports: dict[str, Transport] = {}

    def transport_for(self, request: Request) -> Transport:
        """Return the transport, once it has checked the request. No server is touched."""
        wanted = self._only or request.options.transport
        name = choose_transport(request.servers, self._device) if wanted == "auto" else wanted
        if name not in self._transports:
            self._transports[name] = TRANSPORTS[name](self._device)
        self._transports[name].check(request)
        return self._transports[name]

    def forget(self, servers: Sequence[Endpoint]) -> None:
        for transport in self._transports.values():
            each(servers, transport.forget)

    def close(self) -> None:
        while self._transports:
            self._transports.popitem()[1].close()


def push(source: WeightSource, transport: Transport, request: Request, *, again: bool) -> None:
    """Send all the buckets to the request's servers. An error is raised on every rank of the source."""
    servers, lane = request.servers, source.lane(by_stage=transport.by_stage)
    senders = transport.senders(servers, lane)
    mine = [server for server, sender in zip(servers, senders, strict=True) if sender == source.rank]
    limit = request.options.bucket_bytes or (CPU_BUCKET_BYTES if transport.device.type == "cpu" else BUCKET_BYTES)
    delivery = Delivery(lane, tuple(sorted(set(transport.receivers(servers, senders)))), limit)
    with source.together():
        if source.rank == 0:
            _as_rollout_error(transport.begin, servers, request)

    failure: RolloutError | None = None
    wait: Wait = lambda: None  # noqa: E731
    # A rank whose server has failed goes on through the buckets, since the other ranks need its pieces.
    for bucket in source.buckets(delivery, transport.allocate, again=again):
        if failure is None:
            try:
                _as_rollout_error(wait)
            except RolloutError as error:
                failure = error
        transport.share(servers, bucket, failure)
        if failure is None and mine:
            try:
                wait = _as_rollout_error(transport.send, mine, bucket)
            except RolloutError as error:
                failure = error
    with source.together():
        if failure is not None:
            raise failure
        _as_rollout_error(wait)
    source.on_first_rank(lambda: transport.end(servers))


def _as_rollout_error(function: Callable[..., T], *arguments: Any) -> T:
    """A transport can also fail in torch, in safetensors or on the disk, and the workers are none the worse for it."""
    try:
        return function(*arguments)
    except RolloutError:
        raise
    except Exception as error:
        raise RolloutError(f"The weights could not be sent: {error!r}") from error
