"""Copy a snapshot's chunks to host memory that nothing else refers to.

The memory is pageable. Pinning it would take about as long as the copy, and torch's pinned allocator rounds sizes up to
powers of two and keeps what is freed.
"""

import mmap
import socket
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from megatron_rl.checkpoint.boxes import Box
from megatron_rl.checkpoint.folder import saving
from megatron_rl.errors import InputError
from megatron_rl.host_memory import free_memory
from megatron_rl.ranks import gather, together

_ALIGNMENT = 64
_MADV_FREE = 8  # conda's Python is built against headers that are too old to have it


def check_room(chunks: list[Box], path: Path) -> None:
    """A collective. Linux grants more memory than it has, and then kills a process that uses it."""
    host = socket.gethostname()
    shares = gather((host, sum(box.data.nbytes for box in chunks)))
    with together(), saving(path):
        if (needed := sum(size for theirs, size in shares if theirs == host)) > (free := free_memory()):
            raise InputError(
                f"A save with wait=False needs {needed / 2**30:.1f} GiB of host memory on {host}, which has "
                f"{free / 2**30:.1f} GiB free. Save with wait=True, which needs no such copy."
            )


class HostCopy:
    """Each snapshot reuses the memory of the last, since a copy into new memory is mostly page faults."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None

    def copy_to_host(self, chunks: list[Box]) -> list[Box]:
        """The copies are complete on return, and last until `release`."""
        sizes = [box.data.nbytes + -box.data.nbytes % _ALIGNMENT for box in chunks]
        if self._memory is None or len(self._memory) < sum(sizes):
            self._memory = mmap.mmap(-1, max(sum(sizes), 1), mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel may be built without huge pages
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        copies, room = [], np.frombuffer(self._memory, np.uint8)
        for box, size in zip(chunks, sizes, strict=True):
            # Sliced in NumPy, the tensor has a storage of its own size. torch.save writes all of a tensor's storage.
            copy = torch.from_numpy(room[: box.data.nbytes]).view(box.data.dtype).view(box.data.shape)
            copies.append(box._replace(data=copy.copy_(box.data.detach())))
            room = room[size:]
        return copies

    def release(self) -> None:
        """Let the kernel take the pages whenever it needs them. It counts them as available, like cached files."""
        if self._memory is not None:
            try:
                self._memory.madvise(_MADV_FREE)
            except OSError:  # as in gVisor
                self.close()

    def close(self) -> None:
        self._memory = None
