"""A broadcast over NCCL or gloo.

Each sender has a group of its own with each of its servers. A server takes the pipeline stages' buckets in any order,
so in a group of several servers two of them could wait for each other. And a server that dies stops only its own group.
"""

import socket
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.errors import RolloutError
from megatron_rl.weights.bucket import Bucket
from megatron_rl.weights.server import Server, each
from megatron_rl.weights.transports.base import Transport, Wait, own_address
from megatron_rl.weights.update import Request


class _Link:
    def __init__(self, server: Server, device: torch.device) -> None:
        self._server, self._on_gpu, self.name = server, device.type == "cuda", f"megatron_rl-{uuid.uuid4().hex}"
        host, _ = own_address(server)
        # Left to itself, torch's store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, size, timeout = listener.getsockname()[1], 1 + server.ranks, timedelta(seconds=server.timeout)
        store = dist.TCPStore(host, port, size, True, timeout, False, master_listen_fd=listener.detach())
        # Joining blocks until the server joins too, which it never does if it refuses the call below.
        joined: Future[Any] = Future()
        threading.Thread(target=self._join, args=(joined, store, host, size, timeout), daemon=True).start()
        place = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        backend = "nccl" if self._on_gpu else "gloo"
        server.call("/init_weights_update_group", {**place, "group_name": self.name, "backend": backend})
        self.group = joined.result()

    def _join(self, joined: "Future[Any]", store: dist.Store, host: str, size: int, timeout: timedelta) -> None:
        try:
            # These are the prefixes under which SGLang, and torch within it, look for the group's addresses.
            for prefix in (self.name, f"{self.name}/", "cuda/" if self._on_gpu else "cpu/"):
                store = dist.PrefixStore(prefix, store)
            backend: Any = dist.ProcessGroupNCCL if self._on_gpu else dist.ProcessGroupGloo
            if self._on_gpu:
                options = backend.Options()
                options._timeout = 2 * timeout  # NCCL's own timeout ends the process, so ours must come first
            else:
                options = backend._Options()
                options._timeout, options._devices = timeout, [backend.create_device(hostname=host)]
            joined.set_result(backend(store, 0, size, options))
        except Exception as error:
            joined.set_exception(RolloutError(f"{self._server.url} did not join the process group: {error}"))

    def close(self) -> None:
        """The server closes its end, which also ends a broadcast that it never took."""
        with suppress(RolloutError):
            self._server.briefly().call("/destroy_weights_update_group", {"group_name": self.name})
        if self._on_gpu:
            self.group.abort()


class ProcessGroup(Transport):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._links: dict[str, _Link] = {}

    def check(self, request: Request) -> None:
        self._check_same_device(request)

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def send(self, servers: Sequence[Server], bucket: Bucket) -> Wait:
        each([server for server in servers if server.url not in self._links], self._connect)
        entries = bucket.layout.entries
        body = {
            "names": [entry.name for entry in entries],
            "dtypes": [str(entry.dtype).removeprefix("torch.") for entry in entries],
            "shapes": [entry.shape for entry in entries],
            "load_format": "flattened_bucket",
            "flush_cache": False,
        }
        links = {server.url: self._links[server.url] for server in servers}
        replies = self._in_background(
            servers,
            lambda server: server.call(
                "/update_weights_from_distributed", {**body, "group_name": links[server.url].name}
            ),
        )
        # From this thread, so that NCCL's kernels start in the same order on every rank.
        works = [link.group.broadcast(bucket.buffer, 0) for link in links.values()]

        def wait() -> None:
            replies()  # first, since a server that refuses the bucket never posts its half of the broadcast
            for work in works:
                work.wait()

        return wait

    def _connect(self, server: Server) -> None:
        self._links[server.url] = _Link(server, self.device)

    def forget(self, server: Server) -> None:
        if link := self._links.pop(server.url, None):
            link.close()

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
        super().close()
