"""What a sync needs of a transport. Each rank has its own, which it keeps from one sync to the next."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import urlsplit

import torch
from torch import Tensor

from megatron_rl.errors import InputError, RolloutError
from megatron_rl.ranks import gather
from megatron_rl.weights.bucket import Bucket, Share
from megatron_rl.weights.update import Endpoint, Request, each

T = TypeVar("T")
Wait = Callable[[], object]


class Transport(ABC):
    """Attributes:
    by_stage: Whether each pipeline stage sends its own weights. Otherwise all ranks work as one lane.
    shares: By URL, the experts to send each of the server's ranks in this update.
    """

    by_stage = True
    shares: Mapping[str, Sequence[Share]]

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._thread = ThreadPoolExecutor(1)

    def check(self, request: Request) -> None:  # noqa: B027
        """Refuse what this transport cannot do, before any server is touched. All ranks call it."""

    def can_route(self, server: Endpoint) -> bool:
        """Whether this transport can send each of the server's ranks only its own share."""
        return False

    def route(self, shares: Mapping[str, Sequence[Share]]) -> None:
        """All ranks call it before `senders`."""
        self.shares = shares

    def senders(self, servers: Sequence[Endpoint], lane: Sequence[int]) -> list[int]:
        """Return the rank that serves each server. All ranks call it. Spreading them uses every rank's link."""
        return [lane[at * len(lane) // len(servers)] for at in range(len(servers))]

    def receivers(self, servers: Sequence[Endpoint], senders: Sequence[int]) -> Collection[int]:
        """Return the ranks that need every bucket in their memory. They include the `senders`."""
        return senders

    def needs(self, servers: Sequence[Endpoint], senders: Sequence[int]) -> Iterable[tuple[int, Share]]:
        """Return the ranks that get buckets, each with a share that it needs. A rank may be listed with several."""
        return [(rank, None) for rank in self.receivers(servers, senders)]

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def begin(self, servers: Sequence[Endpoint], request: Request) -> None:
        """Runs on rank 0, before the first bucket."""
        each(servers, lambda server: server.begin_update())

    def share(self, servers: Sequence[Endpoint], bucket: Bucket, failure: RolloutError | None) -> None:  # noqa: B027
        """Give the senders what they need of the other receivers. It must raise on all ranks or on none.

        All ranks call it with all the servers, between the wait for one bucket and the `send` of the next.

        Args:
            bucket: Empty on a rank that needs none of its tensors.
            failure: What has gone wrong on this rank in this update.
        """

    @abstractmethod
    def send(self, servers: Sequence[Endpoint], bucket: Bucket) -> Wait:
        """Start sending. The bucket stays as it is until the returned function has been called and has returned."""

    def settle(self) -> None:  # noqa: B027
        """All ranks call it once the servers have taken the last bucket."""

    def end(self, servers: Sequence[Endpoint]) -> None:
        """Runs on rank 0, after the last bucket."""
        each(servers, lambda server: server.end_update())

    def forget(self, server: Endpoint) -> None:  # noqa: B027
        """Drop what is kept for a server that has failed or restarted."""

    def close(self) -> None:
        self._thread.shutdown()

    def _in_background(self, servers: Sequence[Endpoint], action: Callable[[Endpoint], object]) -> Wait:
        return self._thread.submit(each, servers, action).result

    def _check_same_device(self, request: Request) -> None:
        for server in request.servers:
            if server.facts["device"] != self.device.type:
                raise InputError(
                    f"transport={request.options.transport!r} needs one kind of device, but the trainer is on "
                    f"{self.device.type} and {server.url} on {server.facts['device']}. Use 'http' or 'disk'."
                )


def as_rollout_error(error: Exception) -> RolloutError:
    """A transport can also fail in torch, in safetensors or on the disk, and the workers are none the worse for it."""
    return error if isinstance(error, RolloutError) else RolloutError(f"The weights could not be sent: {error!r}")


def meet(value: T, failure: RolloutError | None) -> list[T]:
    """Return every rank's `value`, or raise the first rank's `failure` on all."""
    reports = gather((None if failure is None else str(failure), value))
    for rank, (message, _) in enumerate(reports):
        if message is not None:
            raise RolloutError(f"rank {rank}: {message}") from failure
    return [theirs for _, theirs in reports]


def own_address(server: Endpoint) -> tuple[str, bool]:
    """Return the address from which this machine reaches a server, and whether that is the server's own."""
    url = urlsplit(server.url)
    family, kind, _, _, address = socket.getaddrinfo(url.hostname, url.port or 80, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # this sends nothing
        return probe.getsockname()[0], probe.getsockname()[0] == address[0]
