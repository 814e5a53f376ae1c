"""The server reads the sender's own buffer: through CUDA IPC on a GPU, and from shared memory on a CPU."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from megatron_rl.errors import InputError
from megatron_rl.ranks import gather, together
from megatron_rl.weights.bucket import Bucket
from megatron_rl.weights.server import Server
from megatron_rl.weights.transports.base import Transport, Wait, own_address
from megatron_rl.weights.transports.http import flattened_bucket, post_bucket
from megatron_rl.weights.update import Request

# The server numbers the GPUs otherwise than a rank does. Its own version of torch's function takes a UUID.
_TORCH_REBUILD = b"ctorch.multiprocessing.reductions\nrebuild_cuda_tensor\n"
_SGLANG_REBUILD = b"csglang.srt.utils.patch_torch\n_rebuild_cuda_tensor_modified\n"
_DEVICE_ARGUMENT = 6


class SharedMemory(Transport):
    by_stage = False  # a server is beside the ranks of only one stage

    def check(self, request: Request) -> None:
        self._check_same_device(request)
        with together():
            own = {server.url for server in request.servers if own_address(server)[1]}
        local, self._senders = gather(own), {}
        for server in request.servers:
            if not (near := [rank for rank, urls in enumerate(local) if server.url in urls]):
                raise InputError(f"transport='shared_memory' needs a rank on the machine of {server.url}.")
            on_its_gpu = near[server.facts["base_gpu_id"] % len(near)]
            self._senders[server.url] = on_its_gpu if server.beside is None else server.beside

    def senders(self, servers: Sequence[Server], lane: Sequence[int]) -> list[int]:
        return [self._senders[server.url] for server in servers]

    def allocate(self, size: int) -> Tensor:
        if self.device.type == "cuda":
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        # torch starts a helper for this, which lives as long as the server. Whoever waits for one of our pipes to
        # close, as multiprocessing does to join a process, would wait as long.
        with _no_descriptor_inherited():
            storage = torch.UntypedStorage._new_using_filename_cpu(size)
        return torch.empty(0, dtype=torch.uint8).set_(storage)

    def send(self, servers: Sequence[Server], bucket: Bucket) -> Wait:
        payloads = {server.url: [_by_handle(bucket) for _ in range(server.ranks)] for server in servers}
        return self._in_background(servers, lambda server: post_bucket(server, payloads[server.url]))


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


def _by_handle(bucket: Bucket) -> bytes:
    """Each payload counts as one more user of the memory, until its reader lets go."""
    buffer = bucket.buffer
    if buffer.is_cuda:
        function, given = reductions.reduce_tensor(buffer)
        arguments = list(given)
        arguments[_DEVICE_ARGUMENT] = str(torch.cuda.get_device_properties(buffer.device).uuid)
        handle = _Call(function, tuple(arguments))
    else:  # by name: torch's default passes a descriptor, which only a process of the same family can take
        storage = buffer.untyped_storage()
        named = _Call(reductions.rebuild_storage_filename, (type(storage), *storage._share_filename_cpu_()))
        storage._shared_incref()
        typed = _Call(reductions.rebuild_typed_storage, (named, torch.uint8))
        handle = _Call(reductions.rebuild_tensor, (Tensor, typed, (0, buffer.shape, (1,), False)))
    # Protocol 3 spells a function's name out as plain lines.
    pickled = pickle.dumps(flattened_bucket(bucket.layout, handle), protocol=3)
    return pickled.replace(_TORCH_REBUILD, _SGLANG_REBUILD)
