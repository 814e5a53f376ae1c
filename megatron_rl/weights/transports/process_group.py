"""A broadcast over NCCL or gloo.

Each sender has a group of its own with each of its servers. A server takes the pipeline stages' buckets in any order,
so in a group of several servers two of them could wait for each other. And a server that dies stops only its own group.

A server with expert parallelism and our plugin has a group for each share of its experts. Those groups have different
ranks of ours as their roots, so all shares travel at once. One request a bucket tells all of the server's ranks what to
receive, and so our ranks meet after each bucket and work as one lane.
"""

import os
import socket
import threading
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.background import in_background
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.ranks import environment, gather, loopback_interface, together
from megatron_rl.weights.bucket import Bucket, Layout, Share
from megatron_rl.weights.transports.base import Transport, Wait, as_rollout_error, meet, own_address
from megatron_rl.weights.update import Endpoint, Request, each

_ENVIRONMENT = threading.Lock()


class _Audience(NamedTuple):
    """The `ranks` of a server that take one broadcast. None is all of them, through SGLang's own routes."""

    url: str
    share: Share = None
    ranks: tuple[int, ...] | None = None


class _Link:
    def __init__(self, server: Endpoint, device: torch.device, ranks: tuple[int, ...] | None = None) -> None:
        self._server, self._on_gpu, self.name = server, device.type == "cuda", f"megatron_rl-{uuid.uuid4().hex}"
        host, _ = own_address(server)
        # Left to itself, torch's store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, size = listener.getsockname()[1], 1 + (len(ranks) if ranks else server.ranks)
        timeout = timedelta(seconds=server.timeout)
        store = dist.TCPStore(host, port, size, True, timeout, False, master_listen_fd=listener.detach())
        # Joining blocks until the server joins too, which it never does if it refuses the call below.
        joined = in_background(self._join, store, host, size, timeout)
        place = {"master_address": host, "master_port": port, "world_size": size, "group_name": self.name}
        place["backend"], self._is_new = "nccl" if self._on_gpu else "gloo", True
        if ranks is None:
            server.call("/init_weights_update_group", {**place, "rank_offset": 1})
            self._group = joined.result()
            return
        # It connects now, while a refusal would reach this rank. Another rank may post the requests for the buckets.
        first = {"ranks": ranks, "join": place, "receive": self.describe(Layout({"first": ((1,), torch.uint8)}))}
        reply = in_background(_post_groups, server, [first])
        self._group = _unless_refused(joined, reply)
        work = self.broadcast(torch.zeros(1, dtype=torch.uint8, device=device), reply)
        reply.result()
        work.wait()

    def _join(self, store: dist.Store, host: str, size: int, timeout: timedelta) -> Any:
        # These are the prefixes under which SGLang, and torch within it, look for the group's addresses.
        for prefix in (self.name, f"{self.name}/", "cuda/" if self._on_gpu else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        backend: Any = dist.ProcessGroupNCCL if self._on_gpu else dist.ProcessGroupGloo
        options = backend.Options() if self._on_gpu else backend._Options()
        options._timeout = timeout
        if not self._on_gpu:
            options._devices = [backend.create_device(hostname=host)]
            return backend(store, 0, size, options)
        # By default, a group whose other end dies takes this process with it.
        with _ENVIRONMENT, environment({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}):
            return backend(store, 0, size, options)

    def describe(self, layout: Layout) -> dict[str, Any]:
        """Return what SGLang needs to know to receive a bucket from this group."""
        return {
            "names": [entry.name for entry in layout.entries],
            "dtypes": [str(entry.dtype).removeprefix("torch.") for entry in layout.entries],
            "shapes": [entry.shape for entry in layout.entries],
            "load_format": "flattened_bucket",
            "group_name": self.name,
        }

    def broadcast(self, buffer: Tensor, reply: "Future[Any] | None" = None) -> Any:
        """NCCL connects inside its first broadcast, and would wait for ever on a server that has refused it."""
        if reply is None or not self._is_new:
            return self._group.broadcast(buffer, 0)
        work, self._is_new = _unless_refused(in_background(self._group.broadcast, buffer, 0), reply), False
        return work

    def close(self) -> None:
        """The server closes its end, which also ends a broadcast that it never took."""
        with suppress(RolloutError):
            self._server.briefly().call("/destroy_weights_update_group", {"group_name": self.name})
        if self._on_gpu:
            in_background(self._group.abort)


def _unless_refused(started: "Future[Any]", reply: "Future[Any]") -> Any:
    if started not in wait([started, reply], return_when=FIRST_COMPLETED).done:
        reply.result()
    return started.result()


def _post_groups(server: Endpoint, groups: Sequence[dict[str, Any]]) -> None:
    """compat/sglang/rank_groups.py is the other end."""
    body = {"handler": "megatron_rl.rank_groups", "payload": {"groups": groups}, "flush_cache": False}
    server.call("/plugin_weight_update", body)


class ProcessGroup(Transport):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._links: dict[_Audience, _Link] = {}
        self._works: list[Any] = []  # this rank's broadcasts of shares that the servers may not have taken yet

    def check(self, request: Request) -> None:
        self._check_same_device(request)
        on_loopback = self.device.type == "cuda" and os.environ.get("NCCL_SOCKET_IFNAME") == loopback_interface()
        with together():
            for server in request.servers:
                if server.facts["pp_size"] > 1:
                    raise InputError(f"{server.url} has pp_size above 1, which joins no group. Use transport='disk'.")
                if on_loopback and not own_address(server)[1]:
                    raise InputError(
                        f"NCCL is on the loopback interface, and {server.url} on another machine. "
                        "Set NCCL_SOCKET_IFNAME before the workers start."
                    )

    def can_route(self, server: Endpoint) -> bool:
        return bool(server.facts.get("megatron_rl_plugin"))

    def route(self, shares: Mapping[str, Sequence[Share]]) -> None:
        super().route(shares)
        self.by_stage = not any(map(any, shares.values()))

    def senders(self, servers: Sequence[Endpoint], lane: Sequence[int]) -> list[int]:
        audiences = [audience for server in servers for audience in _audiences(server.url, self.shares[server.url])]
        # Neighbours get the same experts, which then reach their node only once.
        audiences.sort(key=lambda audience: min(audience.share or [0]))
        linked = gather(list(self._links))
        self._roots = _place(audiences, lane, {audience: rank for rank in lane for audience in linked[rank]})
        first = {audience.url: root for audience, root in reversed(self._roots.items())}
        return [first[server.url] for server in servers]

    def needs(self, servers: Sequence[Endpoint], senders: Sequence[int]) -> Iterable[tuple[int, Share]]:
        return [(root, audience.share) for audience, root in self._roots.items()]

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def share(self, servers: Sequence[Endpoint], bucket: Bucket, failure: RolloutError | None) -> None:
        """Start the broadcasts of shares. Once all ranks are here, the servers have taken those of the last bucket."""
        if self.by_stage:
            return
        own: list[tuple[str, dict[str, Any]]] = []
        works, by_url = [], {server.url: server for server in servers}
        mine = [one for one, root in self._roots.items() if root == dist.get_rank() and one.ranks and not failure]
        try:
            for audience in [audience for audience in mine if audience not in self._links]:
                self._connect(by_url[audience.url], audience)
            # Before any broadcast: loading a kernel or freeing memory would wait for it, and it waits for the meeting.
            parts = {share: bucket.select(share) for share in {audience.share for audience in mine}}
            for audience in mine:
                if (part := parts[audience.share]).layout.entries:
                    link = self._links[audience]
                    works.append(link.broadcast(part.buffer))
                    own.append((audience.url, {"ranks": audience.ranks, "receive": link.describe(part.layout)}))
        except Exception as error:
            failure = as_rollout_error(error)
        self._groups = [pair for theirs in meet(own, failure) for pair in theirs]
        self.settle()
        self._works = works

    def send(self, servers: Sequence[Endpoint], bucket: Bucket) -> Wait:
        routed = [server for server in servers if any(self.shares[server.url])]
        whole = [server for server in servers if server not in routed and bucket.layout.entries]
        replies, works = [], []
        for server in routed:
            if groups := [group for url, group in self._groups if url == server.url]:
                replies.append(in_background(_post_groups, server, groups))
        each([server for server in whole if _Audience(server.url) not in self._links], self._connect)
        for server in whole:
            link = self._links[_Audience(server.url)]
            body = {**link.describe(bucket.layout), "flush_cache": False}
            replies.append(in_background(server.call, "/update_weights_from_distributed", body))
            works.append(link.broadcast(bucket.buffer, replies[-1]))  # in turn, so that all ranks keep one order

        def finish() -> None:
            # The replies first, since a server that refuses the bucket never posts its half of the broadcast.
            for reply in wait(replies).done:
                reply.result()
            for work in works:
                work.wait()

        return finish

    def settle(self) -> None:
        while self._works:
            with suppress(RuntimeError):  # the server's reply has shown that it arrived, even if the server died since
                self._works.pop().wait()

    def _connect(self, server: Endpoint, audience: _Audience | None = None) -> None:
        audience = audience or _Audience(server.url)
        self._links[audience] = _Link(server, self.device, audience.ranks)

    def forget(self, server: Endpoint) -> None:
        self._works = []
        for audience in [audience for audience in list(self._links) if audience.url == server.url]:
            self._links.pop(audience).close()

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
        super().close()


def _place(
    audiences: Sequence[_Audience], lane: Sequence[int], linked: Mapping[_Audience, int]
) -> dict[_Audience, int]:
    """Return each audience's root. It stays as replicas come and go, since each group takes GPU memory at both ends."""
    roots, use = {}, Counter(linked.values())
    for at, audience in enumerate(audiences):
        start = at * len(lane) // len(audiences)
        if audience in linked or not linked:
            roots[audience] = linked.get(audience, lane[start])
        else:
            roots[audience] = min((*lane[start:], *lane[:start]), key=use.__getitem__)
            use[roots[audience]] += 1
    return roots


def _audiences(url: str, shares: Sequence[Share]) -> list[_Audience]:
    if not any(shares):
        return [_Audience(url)]
    return [
        _Audience(url, share, tuple(rank for rank, its in enumerate(shares) if its == share))
        for share in dict.fromkeys(shares)
    ]
