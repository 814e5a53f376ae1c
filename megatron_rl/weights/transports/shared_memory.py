"""Each rank of a server reads the buffer of the trainer's rank on its own GPU: by CUDA IPC, or on a CPU by name.

So no process opens a context on another GPU. The ranks meet on the host after each bucket, and do not wait for a server
inside NCCL, which would spin on the GPUs that the server is loading on. A rank is brought only the experts that its
readers hold.
"""

import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing import reductions

from megatron_rl.errors import InputError, RolloutError
from megatron_rl.ranks import gather, together
from megatron_rl.weights.bucket import EMPTY, Bucket, Entry, Share
from megatron_rl.weights.transports.base import Transport, Wait, meet, own_address
from megatron_rl.weights.transports.http import flattened_bucket, post_bucket
from megatron_rl.weights.update import Endpoint, Request

# The server numbers the GPUs otherwise than a rank does. Its own version of torch's function takes a UUID.
_TORCH_REBUILD = b"ctorch.multiprocessing.reductions\nrebuild_cuda_tensor\n"
_SGLANG_REBUILD = b"csglang.srt.utils.patch_torch\n_rebuild_cuda_tensor_modified\n"
_DEVICE_ARGUMENT, _COUNTER_ARGUMENTS = 6, slice(11, 13)


class SharedMemory(Transport):
    by_stage = False  # a server is beside the ranks of only one stage

    def check(self, request: Request) -> None:
        self._check_same_device(request)
        with together():
            own = {server.url for server in request.servers if own_address(server)[1]}
        local = gather(own)
        self._beside: dict[str, list[int]] = {}  # by URL, our rank on the GPU of each of the server's ranks
        for server in request.servers:
            if not (near := [rank for rank, urls in enumerate(local) if server.url in urls]):
                raise InputError(f"transport='shared_memory' needs a rank on the machine of {server.url}.")
            if server.facts["pp_size"] > 1:
                raise InputError(
                    f"{server.url} has pp_size above 1, and so answers before its later stages have read a bucket. "
                    "Use transport='http' or 'disk'."
                )
            if server.beside is None and (server.facts["nnodes"] or 1) > 1:
                raise InputError(
                    f"{server.url} spans several nodes, and transport='shared_memory' cannot tell which ranks share "
                    "its GPUs. Have the engine launch it beside the workers, or choose another transport."
                )
            if server.beside is None:
                self._beside[server.url] = [near[gpu % len(near)] for gpu in _gpus(server)]
            else:
                self._beside[server.url] = list(range(server.beside, server.beside + server.ranks))

    def can_route(self, server: Endpoint) -> bool:
        return True

    def senders(self, servers: Sequence[Endpoint], lane: Sequence[int]) -> list[int]:
        return [self._beside[server.url][0] for server in servers]

    def needs(self, servers: Sequence[Endpoint], senders: Sequence[int]) -> Iterable[tuple[int, Share]]:
        return [pair for one in servers for pair in zip(self._beside[one.url], self.shares[one.url], strict=True)]

    def allocate(self, size: int) -> Tensor:
        if self.device.type == "cuda":
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        # torch starts a helper for this, which lives as long as the server. Whoever waits for one of our pipes to
        # close, as multiprocessing does to join a process, would wait as long.
        with _no_descriptor_inherited():
            storage = torch.UntypedStorage._new_using_filename_cpu(size)
        return torch.empty(0, dtype=torch.uint8).set_(storage)

    def share(self, servers: Sequence[Endpoint], bucket: Bucket, failure: RolloutError | None) -> None:
        """Once all ranks are here, every buffer of this bucket is full, and no server reads one of the last."""
        readers = {(server.url, at): rank for server in servers for at, rank in enumerate(self._beside[server.url])}
        handles: list[_Handle] = []
        own: dict[tuple[str, int], bytes] = {}
        try:
            for url, at in (reader for reader, rank in readers.items() if rank == dist.get_rank()):
                entries = bucket.layout.within(self.shares[url][at])
                if len(bucket.buffer):
                    handles.append(_new_handle(bucket.buffer))
                own[url, at] = _payload(entries, handles[-1].opening() if handles else EMPTY.buffer)
        except Exception as error:
            failure = failure or RolloutError(f"The weights could not be shared: {error!r}")
        try:
            self._payloads = {reader: payload for theirs in meet(own, failure) for reader, payload in theirs.items()}
        except RolloutError:
            for handle in handles:
                handle.withdraw(bucket.buffer)
            raise

    def send(self, servers: Sequence[Endpoint], bucket: Bucket) -> Wait:
        payloads = {server.url: [self._payloads[server.url, at] for at in range(server.ranks)] for server in servers}
        return self._in_background(servers, lambda server: post_bucket(server, payloads[server.url]))


def _gpus(server: Endpoint) -> list[int]:
    """Return the GPU of each of its ranks, as SGLang places them."""
    return [server.facts["base_gpu_id"] + rank * server.facts["gpu_id_step"] for rank in range(server.ranks)]


@contextmanager
def _no_descriptor_inherited() -> Iterator[None]:
    def inherit(descriptor: int, wanted: bool) -> None:
        with suppress(OSError):  # another thread has closed it
            os.set_inheritable(descriptor, wanted)

    with ExitStack() as undo:
        stderr = os.dup(2)
        undo.callback(os.close, stderr)
        undo.callback(os.dup2, stderr, 2)
        os.dup2(undo.enter_context(open(os.devnull, "w")).fileno(), 2)  # the helper may write to it
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # the listing's own is closed by now
                if descriptor > 2 and os.get_inheritable(descriptor):
                    inherit(descriptor, False)
                    undo.callback(inherit, descriptor, True)
        yield


class _Call(NamedTuple):
    """Unpickles as the result of a call."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _CudaHandle(NamedTuple):
    """The arguments of torch's `rebuild_cuda_tensor`."""

    arguments: tuple[Any, ...]

    def opening(self) -> _Call:
        return _Call(reductions.rebuild_cuda_tensor, self.arguments)

    def withdraw(self, buffer: Tensor) -> None:
        torch.UntypedStorage._release_ipc_counter_cuda(*self.arguments[_COUNTER_ARGUMENTS])


class _HostHandle(NamedTuple):
    """By name: torch's default passes a descriptor, which only a process of the same family can take."""

    file: tuple[Any, ...]
    nbytes: int

    def opening(self) -> _Call:
        named = _Call(reductions.rebuild_storage_filename, (torch.UntypedStorage, *self.file))
        typed = _Call(reductions.rebuild_typed_storage, (named, torch.uint8))
        return _Call(reductions.rebuild_tensor, (Tensor, typed, (0, (self.nbytes,), (1,), False)))

    def withdraw(self, buffer: Tensor) -> None:
        buffer.untyped_storage()._shared_decref()


_Handle = _CudaHandle | _HostHandle


def _new_handle(buffer: Tensor) -> _Handle:
    """Each counts as one more user of the memory, until its reader lets go or it is withdrawn."""
    if buffer.is_cuda:
        arguments = list(reductions.reduce_tensor(buffer)[1])
        arguments[_DEVICE_ARGUMENT] = str(torch.cuda.get_device_properties(buffer.device).uuid)
        return _CudaHandle(tuple(arguments))
    storage = buffer.untyped_storage()
    handle = _HostHandle(storage._share_filename_cpu_(), len(buffer))
    storage._shared_incref()
    return handle


def _payload(entries: Sequence[Entry], buffer: _Call | Tensor) -> bytes:
    # Protocol 3 spells a function's name out as plain lines.
    pickled = pickle.dumps(flattened_bucket(entries, buffer), protocol=3)
    return pickled.replace(_TORCH_REBUILD, _SGLANG_REBUILD)
