"""A broadcast over NCCL or gloo.

Each sender has a group of its own with each of its servers. A server takes the pipeline stages' buckets in any order,
so in a group of several servers two of them could wait for each other. And a server that dies stops only its own group.
"""

import os
import socket
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.background import in_background
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.ranks import environment, loopback_interface, together
from megatron_rl.weights.bucket import Bucket
from megatron_rl.weights.transports.base import Transport, Wait, own_address
from megatron_rl.weights.update import Endpoint, Request, each

_ENVIRONMENT = threading.Lock()


class _Link:
    def __init__(self, server: Endpoint, device: torch.device) -> None:
        self._server, self._on_gpu, self.name = server, device.type == "cuda", f"megatron_rl-{uuid.uuid4().hex}"
        host, _ = own_address(server)
        # Left to itself, torch's store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, size, timeout = listener.getsockname()[1], 1 + server.ranks, timedelta(seconds=server.timeout)
        store = dist.TCPStore(host, port, size, True, timeout, False, master_listen_fd=listener.detach())
        # Joining blocks until the server joins too, which it never does if it refuses the call below.
        joined = in_background(self._join, store, host, size, timeout)
        place = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        backend = "nccl" if self._on_gpu else "gloo"
        server.call("/init_weights_update_group", {**place, "group_name": self.name, "backend": backend})
        self._group, self._is_new = joined.result(), True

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

    def broadcast(self, buffer: Tensor, reply: "Future[Any]") -> Any:
        """NCCL connects inside its first broadcast, and would wait for ever on a server that has refused it."""
        if not self._is_new:
            return self._group.broadcast(buffer, 0)
        started = in_background(self._group.broadcast, buffer, 0)
        if started not in wait([started, reply], return_when=FIRST_COMPLETED).done:
            reply.result()
        self._is_new = False
        return started.result()

    def close(self) -> None:
        """The server closes its end, which also ends a broadcast that it never took."""
        with suppress(RolloutError):
            self._server.briefly().call("/destroy_weights_update_group", {"group_name": self.name})
        if self._on_gpu:
            in_background(self._group.abort)


class ProcessGroup(Transport):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._links: dict[str, _Link] = {}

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

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def send(self, servers: Sequence[Endpoint], bucket: Bucket) -> Wait:
        if not bucket.layout.entries:  # SGLang refuses an empty one
            return lambda: None
        each([server for server in servers if server.url not in self._links], self._connect)
        entries = bucket.layout.entries
        body = {
            "names": [entry.name for entry in entries],
            "dtypes": [str(entry.dtype).removeprefix("torch.") for entry in entries],
            "shapes": [entry.shape for entry in entries],
            "load_format": "flattened_bucket",
            "flush_cache": False,
        }
        replies, works = [], []
        for server in servers:
            link = self._links[server.url]
            replies.append(
                in_background(server.call, "/update_weights_from_distributed", {**body, "group_name": link.name})
            )
            works.append(link.broadcast(bucket.buffer, replies[-1]))  # in turn, so that all ranks keep one order

        def finish() -> None:
            # The replies first, since a server that refuses the bucket never posts its half of the broadcast.
            for reply in wait(replies).done:
                reply.result()
            for work in works:
                work.wait()

        return finish

    def _connect(self, server: Endpoint) -> None:
        self._links[server.url] = _Link(server, self.device)

    def forget(self, server: Endpoint) -> None:
        if link := self._links.pop(server.url, None):
            link.close()

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
        super().close()
