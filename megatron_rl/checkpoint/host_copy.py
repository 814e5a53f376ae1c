"""Copy a snapshot's chunks to host memory that nothing else refers to.

The memory is pageable. Pinning it would take about as long as the copy, and torch's pinned allocator rounds sizes up to
powers of two and keeps what is freed.
"""

import socket
from pathlib import Path

import numpy as np
import torch

from megatron_rl.checkpoint.boxes import Box
from megatron_rl.checkpoint.folder import saving
from megatron_rl.errors import InputError
from megatron_rl.host_memory import free_memory
from megatron_rl.ranks import gather, together

# NumPy asks for huge pages, which spare the copy most of its page faults. And malloc returns a block of this size to
# the system when it is freed, where it would keep the many small blocks of single chunks.
_SLAB_BYTES = 256 << 20
_ALIGNMENT = 64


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


def copy_to_host(chunks: list[Box]) -> list[Box]:
    """The copies are complete on return. A slab is freed with the last of its chunks."""
    copies, room = [], np.empty(0, np.uint8)
    for box in chunks:
        if (size := box.data.nbytes) > len(room):
            room = np.empty(max(size, _SLAB_BYTES), np.uint8)
        # Sliced in NumPy, the tensor has a storage of its own size. torch.save writes all of a tensor's storage.
        copy = torch.from_numpy(room[:size]).view(box.data.dtype).view(box.data.shape)
        copies.append(box._replace(data=copy.copy_(box.data.detach())))
        room = room[size + -size % _ALIGNMENT :]
    return copies
