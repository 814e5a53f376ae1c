"""Which storages count as the GPU's, and how many bytes they have. A view shares its storage's mark."""

import contextlib
import math
import weakref

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")


class GpuError(RuntimeError):
    """A real GPU would have raised, crashed or given garbage here."""


def require(condition, message):
    if not condition:
        raise GpuError(message)


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


@contextlib.contextmanager
def plain_torch():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return Tensor.untyped_storage(getattr(tensor, "_local_tensor", tensor))


def is_marked(storage):
    return "gpu_bytes" in vars(storage)


def on_gpu(tensor):
    return is_marked(storage_of(tensor))


def was_freed(tensor):
    return tensor.numel() and not storage_of(tensor).nbytes()


def names_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def spoil(tensor):
    """New pages on a host are zeros, which would hide a read of memory that nothing has written."""
    if tensor.numel() and not tensor.is_meta:
        tensor.fill_(math.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 113)


@contextlib.contextmanager
def as_host_memory(tensors):
    marks = [(storage, vars(storage).pop("gpu_bytes")) for storage in set(map(storage_of, tensors))]
    try:
        with plain_torch():
            yield
    finally:
        for storage, size in marks:
            storage.gpu_bytes = size


class Memory:
    """Bytes of tensors, without an allocator's rounding, its fragmentation or any library's workspace."""

    def __init__(self):
        self.allocated = self.peak = 0

    def mark(self, tensor):
        if not is_marked(storage := storage_of(tensor)):
            storage.gpu_bytes = size = [0]  # a list, so that the finalizer sees later changes
            self.resized(storage)
            weakref.finalize(storage, self._free, size).atexit = False

    def resized(self, storage):
        self.allocated += storage.nbytes() - storage.gpu_bytes[0]
        storage.gpu_bytes[0], self.peak = storage.nbytes(), max(self.peak, self.allocated)

    def _free(self, size):
        self.allocated -= size[0]
