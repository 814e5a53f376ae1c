"""Each bucket becomes a safetensors file, and the servers load the folder. Only the newest folder is kept."""

import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from megatron_rl.errors import InputError
from megatron_rl.ranks import gather
from megatron_rl.weights.bucket import Bucket
from megatron_rl.weights.server import Server, each
from megatron_rl.weights.transports.base import Transport, Wait
from megatron_rl.weights.update import Request


class Disk(Transport):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._written: list[Path] = []  # on rank 0

    def check(self, request: Request) -> None:
        if request.options.folder is None:
            raise InputError("transport='disk' needs a folder that the ranks and the servers can all see.")
        self._root = request.options.folder

    def senders(self, servers: Sequence[Server], lane: Sequence[int]) -> list[int]:
        self._folder = self._root / f"weights-{gather(uuid.uuid4().hex[:12])[0]}"
        return [lane[0]] * len(servers)

    def begin(self, servers: Sequence[Server], request: Request) -> None:
        self._folder.mkdir(parents=True)
        self._written.append(self._folder)
        shutil.copyfile(request.model_folder / "config.json", self._folder / "config.json")

    def send(self, servers: Sequence[Server], bucket: Bucket) -> Wait:
        file = self._folder / f"model-{dist.get_rank()}-{uuid.uuid4().hex[:12]}.safetensors"
        return self._thread.submit(save_file, bucket.layout.views(bucket.buffer), file, {"format": "pt"}).result

    def end(self, servers: Sequence[Server]) -> None:
        body = {"model_path": str(self._folder), "flush_cache": False}
        each(servers, lambda server: server.call("/update_weights_from_disk", body))
        while len(self._written) > 1:  # a server goes back to its last folder if a load fails
            shutil.rmtree(self._written.pop(0), ignore_errors=True)
