"""Each bucket becomes a safetensors file, and the servers load the folder. Only the newest folder is kept.

Rank 0 locks the folder that holds them until the worker shuts down, and deletes only what this transport has written.
"""

import os
import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from megatron_rl.disk import locked
from megatron_rl.errors import InputError
from megatron_rl.ranks import broadcast, on_first_rank
from megatron_rl.weights.bucket import Bucket
from megatron_rl.weights.transports.base import Transport, Wait
from megatron_rl.weights.update import Endpoint, Request, each

_MARK = ".megatron-rl-weights"  # holds its folder's name, so that a copy which a user has made does not pass for ours


class Disk(Transport):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._locks = ExitStack()
        self._locked: set[Path] = set()

    def check(self, request: Request) -> None:
        if request.options.folder is None:
            raise InputError("transport='disk' needs a folder that the ranks and the servers can all see.")
        self._root = request.options.folder
        served = (server.facts["model_path"] for server in request.servers)
        self._inputs = {Path(path).resolve() for path in (request.model_folder, *served) if path}
        on_first_rank(self._lock)

    def _lock(self) -> None:
        if (root := self._root.resolve()) not in self._locked:
            self._locks.enter_context(locked(self._root, "folder"))
            self._locked.add(root)

    def senders(self, servers: Sequence[Endpoint], lane: Sequence[int]) -> list[int]:
        self._folder = self._root / f"megatron_rl-weights-{broadcast(uuid.uuid4().hex[:12])}"
        return [lane[0]] * len(servers)

    def begin(self, servers: Sequence[Endpoint], request: Request) -> None:
        self._folder.mkdir(parents=True)
        (self._folder / _MARK).write_bytes(self._folder.name.encode())
        shutil.copyfile(request.model_folder / "config.json", self._folder / "config.json")

    def send(self, servers: Sequence[Endpoint], bucket: Bucket) -> Wait:
        file = self._folder / f"model-{dist.get_rank()}-{uuid.uuid4().hex[:12]}.safetensors"
        return self._thread.submit(save_file, bucket.layout.views(bucket.buffer), file, {"format": "pt"}).result

    def end(self, servers: Sequence[Endpoint]) -> None:
        # The server's own format may be `dummy`, which reads no folder.
        body = {"model_path": str(self._folder), "load_format": "auto", "flush_cache": False}
        each(servers, lambda server: server.call("/update_weights_from_disk", body))
        # Only now, since a server goes back to its last folder if a load fails.
        for earlier in set(self._root.glob("megatron_rl-weights-*")) - {self._folder}:
            with suppress(OSError):  # it has no mark, or has files of the user's too
                if not earlier.is_symlink() and earlier.resolve() not in self._inputs:
                    _delete_if_ours(earlier)

    def close(self) -> None:
        super().close()
        self._locks.close()


def _delete_if_ours(folder: Path) -> None:
    if (folder / _MARK).read_bytes() == os.fsencode(folder.name):
        for file in (*folder.glob(f"model-*-{'[0-9a-f]' * 12}.safetensors"), folder / "config.json", folder / _MARK):
            file.unlink(missing_ok=True)
        folder.rmdir()
