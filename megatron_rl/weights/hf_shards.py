"""Cut a stream of tensors into safetensors files, which several writers take in turn.

Every writer sees the whole stream, so the files are the same for any number of writers. A writer keeps one file's
tensors in host memory, and writes them in a thread while the stream fills the other writers' files.
"""

import json
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.bridges.checkpoint import INDEX_FILE
from megatron_rl.disk import sync_to_disk
from megatron_rl.progress import counting

SHARD_BYTES = 4 << 30
_ALIGNMENT = 64

Shards = list[dict[str, int]]  # for each file, its tensors' names and bytes


class _HostShard:
    """Each file reuses the memory of the last, since a copy into new memory spends most of its time on page faults."""

    def __init__(self, size: int) -> None:
        self._memory = self._room = np.empty(size, np.uint8)
        self._tensors: dict[str, Tensor] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        if 0 < (size := tensor.nbytes) <= len(self._room):
            place = torch.from_numpy(self._room[:size]).view(tensor.dtype).view(tensor.shape)
            self._tensors[name] = place.copy_(tensor)
            self._room = self._room[size + -size % _ALIGNMENT :]
        else:
            self._tensors[name] = tensor.cpu().contiguous()

    def write(self, file: Path) -> None:
        save_file(self._tensors, file, metadata={"format": "pt"})
        sync_to_disk(file)  # only this node can flush its own cache
        self._room, self._tensors = self._memory, {}


def write_shards(folder: Path, buckets: Iterable[Mapping[str, Tensor]], limit: int, turn: int, writers: int) -> Shards:
    """Write every file whose number is `turn` modulo `writers`, with that number as its name."""
    shards: Shards = [{}]
    host, filled, total = _HostShard(limit), 0, 0
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as thread, counting("of the model exported", lambda: total, in_bytes=True):
        for bucket in buckets:
            for name, tensor in bucket.items():
                if shards[-1] and filled + tensor.nbytes > limit:
                    if (number := len(shards) - 1) % writers == turn:
                        writing = thread.submit(host.write, folder / str(number))
                    shards.append({})
                    filled = 0
                if (len(shards) - 1) % writers == turn:
                    if writing is not None:
                        writing.result()
                    host.add(name, tensor)
                shards[-1][name] = tensor.nbytes
                filled, total = filled + tensor.nbytes, total + tensor.nbytes
        if writing is not None:
            writing.result()
    if (number := len(shards) - 1) % writers == turn:
        host.write(folder / str(number))
    return shards


def name_shards(folder: Path, shards: Shards) -> None:
    """Give the files the names that transformers looks for, with an index if there are several."""
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map = {}
    for number, names in enumerate(shards):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors")
        weight_map.update(dict.fromkeys(names, file.name))
    index = {"metadata": {"total_size": sum(sum(shard.values()) for shard in shards)}, "weight_map": weight_map}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
