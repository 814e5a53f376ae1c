"""What runs in each Ray actor: one worker, and the calls that the driver makes on it. It returns errors as values."""

import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import ray
import torch
import torch.distributed as dist
from huggingface_hub.utils import disable_progress_bars

from megatron_rl import lockstep
from megatron_rl.dispatch.decorator import own_spec
from megatron_rl.dispatch.modes import Call
from megatron_rl.dispatch.network import gloo_environment
from megatron_rl.errors import DamagedError, InputError, LossError, RolloutError
from megatron_rl.ranks import LOOPBACK, loopback_interface


@dataclass(frozen=True)
class Failure:
    """Attributes:
    agreed: The library's own error type, if this is one that all ranks raise together.
    """

    host: str
    time: float
    summary: str
    traceback: str
    position: lockstep.Position
    agreed: type[Exception] | None = None


class Recipe(NamedTuple):
    """How each of `size` ranks gets its worker. `prepare` runs first, and returns the name of torch's backend."""

    size: int
    timeout: timedelta
    prepare: Callable[[], str]
    build: Callable[[], Any]


def _own_gpu() -> int:
    """Ray shows an actor its own GPU alone, unless it has been told to leave CUDA_VISIBLE_DEVICES as it is."""
    if not (assigned := [str(gpu) for gpu in ray.get_gpu_ids()]):
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(assigned[0]) if visible else int(assigned[0])


def _ignore_sigterm() -> None:
    """A scheduler signals every process of a job, and the driver still needs its ranks to save. Ray ends them after it.

    A handler, unlike a mask or SIG_IGN, does not pass to the programs that a rank starts.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


class RankActor:
    def __init__(self, driver_path: list[str]) -> None:
        _ignore_sigterm()
        # So that the driver's own modules, with its losses and worker classes, can be unpickled here.
        sys.path += [entry for entry in driver_path if entry not in sys.path]
        self._listener: socket.socket | None = None
        self._streams: dict[int, Iterator[Any]] = {}
        self._worker: Any = None
        self._failed: tuple[int, Failure] | None = None

    def apply(self, function: Callable[[], Any]) -> Any:
        return function()

    def listen(self, host: str) -> int:
        """Open the rendezvous port. Left to itself, torch would listen on every interface."""
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        return self._listener.getsockname()[1]

    def run(self, cwd: str, failures_seen: int, action: str, *args: Any) -> Any:
        """Refuse a call that was submitted before the driver learned of a failure: it may rely on the failed one."""
        if self._failed is not None and self._failed[0] == failures_seen:
            return replace(self._failed[1], summary=f"Not run, as an earlier call failed: {self._failed[1].summary}")
        with suppress(OSError):  # another machine may lack it
            os.chdir(cwd)
        try:
            with lockstep.watched():
                return getattr(self, f"_{action}")(*args)
        except Exception as error:
            kinds = (DamagedError, InputError, LossError, RolloutError)
            agreed = next((kind for kind in kinds if isinstance(error, kind)), None)
            summary = str(error) if agreed else f"{type(error).__name__}: {error}"
            details = traceback.format_exc()
            failure = Failure(socket.gethostname(), time.time(), summary, details, lockstep.position(), agreed)
            self._failed = failures_seen, failure
            return failure

    def _start(self, recipe: Recipe, rank: int, host: str, port: int, threads: int) -> Any:
        disable_progress_bars()  # every rank's would reach the driver's terminal
        torch.set_num_threads(threads)
        os.environ["LOCAL_RANK"] = str(_own_gpu())
        os.environ.update(gloo_environment(LOOPBACK if host == LOOPBACK else ray.util.get_node_ip_address()))
        if ray.util.get_node_ip_address() == LOOPBACK:  # on a cluster, NCCL may also have to reach rollout servers
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback_interface())
        size, timeout = recipe.size, recipe.timeout
        descriptor = self._listener.detach() if self._listener else None
        store = dist.TCPStore(host, port, size, rank == 0, timeout, master_listen_fd=descriptor)
        dist.init_process_group(recipe.prepare(), store=store, rank=rank, world_size=size, timeout=timeout)
        self._worker = recipe.build()
        return self._worker._world if rank == 0 else None

    def _call(self, name: str, call: Call, send: bool) -> Any:
        method = getattr(self._worker, name)
        spec = own_spec(method)
        result = spec.start(self._worker, call) if spec else method(*call.args, **call.kwargs)
        return result if send else None

    def _get(self, name: str) -> Any:
        return getattr(self._worker, name)

    def _open_stream(self, key: int, name: str, call: Call) -> None:
        self._streams[key] = iter(getattr(self._worker, name)(*call.args, **call.kwargs))

    def _next_bucket(self, key: int) -> dict[str, torch.Tensor] | None:
        stream = self._streams.pop(key)  # one that ends or fails is not kept
        if (bucket := next(stream, None)) is None:
            return None
        self._streams[key] = stream
        # The driver may have no GPU.
        return None if dist.get_rank() else {name: tensor.cpu() for name, tensor in bucket.items()}

    def _close_stream(self, key: int) -> None:
        if isinstance(stream := self._streams.pop(key), Generator):
            stream.close()
