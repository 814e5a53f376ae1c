"""What a rank keeps between weight updates: what it has sent, and the transports through which it pushes buckets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from megatron_rl.bridges.checkpoint import read_json
from megatron_rl.bridges.served_experts import divided_experts
from megatron_rl.errors import RolloutError
from megatron_rl.weights.baseline import Baseline
from megatron_rl.weights.bucket import EMPTY, Share
from megatron_rl.weights.export import BUCKET_BYTES
from megatron_rl.weights.shares import Traffic, has_blocks_of_experts, joined, rank_shares, traffic
from megatron_rl.weights.source import Delivery, WeightSource
from megatron_rl.weights.stages import Stage, Stages
from megatron_rl.weights.transports import TRANSPORTS, choose_transport
from megatron_rl.weights.transports.base import Transport, Wait, as_rollout_error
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
        self.device, self.history, self._only = device, history, only
        self.baseline = Baseline()
        self._transports: dict[str, Transport] = {}
        self._servers: dict[str, Endpoint] = {}

    def transport_for(self, request: Request) -> Transport:
        """Return the transport, once it has checked the request. None of the request's servers is touched."""
        wanted = self._only or request.options.transport
        name = choose_transport(request.servers, self.device) if wanted == "auto" else wanted
        if name not in self._transports:
            self._transports[name] = TRANSPORTS[name](self.device)
        self._transports[name].check(request)
        servers = {server.url: server for server in request.servers}
        if servers.keys() - self._servers.keys():  # a relaunched replica has a new URL, and its old one never returns
            self.forget([server for url, server in self._servers.items() if url not in servers])
            self._servers |= servers
        return self._transports[name]

    def forget(self, servers: Sequence[Endpoint]) -> None:
        for transport in self._transports.values():
            each(servers, transport.forget)

    def close(self) -> None:
        self.baseline = Baseline()
        while self._transports:
            self._transports.popitem()[1].close()


def bucket_limit(request: Request, transport: Transport) -> int:
    return request.options.bucket_bytes or (CPU_BUCKET_BYTES if transport.device.type == "cpu" else BUCKET_BYTES)


def push(
    source: WeightSource, transport: Transport, request: Request, *, again: bool, stages: Sequence[Stage] = ()
) -> Traffic:
    """Send all the buckets to the request's servers. An error is raised on every rank of the source."""
    servers, shares = request.servers, _shares(source, transport, request)
    transport.route(shares)
    lane = source.lane(by_stage=transport.by_stage)
    senders = transport.senders(servers, lane)
    mine = [server for server, sender in zip(servers, senders, strict=True) if sender == source.rank]
    limit = bucket_limit(request, transport)
    needs = joined(transport.needs(servers, senders))
    delivery = Delivery(lane, tuple(needs), limit, tuple(needs.values()) if any(needs.values()) else ())
    with source.together():
        if source.rank == 0:
            _as_rollout_error(transport.begin, servers, request)

    failure: RolloutError | None = None
    wait: Wait = lambda: None  # noqa: E731
    staged, is_routed = Stages(stages, transport.device, transport.allocate), any(map(any, shares.values()))
    counts: Counter[int | None] = Counter()
    # A rank whose server has failed goes on through the buckets, since the other ranks need its pieces.
    for given in source.buckets(delivery, staged.allocate_input, again=again):
        bucket = EMPTY
        if failure is None:
            try:
                try:
                    bucket = _as_rollout_error(staged.run, given)
                finally:  # the server may still be reading the last bucket
                    _as_rollout_error(wait)
            except RolloutError as error:
                failure = error
        transport.share(servers, bucket, failure)
        if failure is None and mine:
            try:
                wait = _as_rollout_error(transport.send, mine, bucket)
            except RolloutError as error:
                failure = error
        counts.update(bucket.layout.bytes_by_expert if is_routed else {None: bucket.layout.nbytes})
    with source.together():
        if failure is not None:
            raise failure
        _as_rollout_error(wait)
    transport.settle()
    source.on_first_rank(lambda: transport.end(servers))
    return traffic(source.gather((lane[0], counts)), shares)


def _shares(source: WeightSource, transport: Transport, request: Request) -> dict[str, list[Share]]:
    """Return, by URL, the experts to send each of the server's ranks."""
    shares: dict[str, list[Share]] = {server.url: [None] * server.ranks for server in request.servers}
    routed = [one for one in request.servers if has_blocks_of_experts(one.facts) and transport.can_route(one)]
    if routed:
        # Only the first rank is sure to see the folder.
        model_type = source.on_first_rank(lambda: read_json(request.model_folder / "config.json").get("model_type"))
        if experts := divided_experts(model_type, source.shapes):
            shares |= {server.url: rank_shares(server.facts, experts) for server in routed}
    return shares


def _as_rollout_error(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except RolloutError:
        raise
    except Exception as error:
        raise as_rollout_error(error) from error
