"""Update SGLang servers from a plain stream of buckets, in this process alone."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import IO

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError, RolloutError
from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.checks import check_server, check_shapes, push_with_proof
from megatron_rl.weights.server import Server, each
from megatron_rl.weights.transports.http import Http
from megatron_rl.weights.update import Report, Request


def load_stream(
    request: Request, tensors: Iterable[Mapping[str, Tensor]], version: int, left: Mapping[str, str]
) -> Report:
    """Args:
    left: By URL, the version that the last update left there. A server with another is new, or has restarted.
    """
    servers = request.servers
    sizes: list[int] = []
    each(servers, check_server)
    before = zip(servers, each(servers, Server.weight_version), strict=True)
    unproven = [server for server, held in before if request.options.verify == "all" and left.get(server.url) != held]
    try:
        with closing(Http(torch.device("cpu"))) as transport, ExitStack() as cleanup:
            buckets: Iterable[Bucket] = _packed(tensors, request.shapes)
            if unproven:
                buckets = _Replayable(buckets, cleanup.enter_context(tempfile.TemporaryFile()))

            def push() -> None:
                sizes.clear()
                transport.begin(servers, request)
                for bucket in buckets:
                    transport.send(servers, bucket)()
                    sizes.append(bucket.layout.nbytes)
                transport.end(servers)

            each(servers, Server.pause)
            push_with_proof(push, partial(each, unproven))
    except InputError as error:
        raise RolloutError(f"{error} The servers stay paused, with a part of the update.") from None
    for step in (Server.flush_cache, lambda server: server.set_weight_version(str(version)), Server.unpause):
        each(servers, step)
    return Report(version=version, urls=[server.url for server in servers], adapter=None, sent_bytes=sum(sizes))


def _packed(stream: Iterable[Mapping[str, Tensor]], wanted: Mapping[str, tuple[int, ...]]) -> Iterator[Bucket]:
    shapes: dict[str, torch.Size] = {}
    for tensors in filter(None, stream):
        shapes |= (own := {name: tensor.shape for name, tensor in tensors.items()})
        check_shapes(own, wanted, whole=False)
        layout = Layout({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        buffer = torch.empty(layout.nbytes, dtype=torch.uint8)
        for name, view in layout.views(buffer).items():
            view.copy_(tensors[name].detach())
        yield Bucket(layout, buffer)
    check_shapes(shapes, wanted, whole=True)


class _Replayable:
    """The proof may need a stream twice, and a whole model need not fit in memory. So it is kept in a file."""

    def __init__(self, buckets: Iterable[Bucket], file: IO[bytes]) -> None:
        self._unread, self._file = iter(buckets), file
        self._layouts: list[Layout] = []

    def __iter__(self) -> Iterator[Bucket]:
        self._file.seek(0)
        for layout in self._layouts:
            yield Bucket(layout, torch.from_numpy(np.fromfile(self._file, np.uint8, layout.nbytes)))
        for bucket in self._unread:
            try:
                bucket.buffer.numpy().tofile(self._file)
            except OSError as error:
                raise InputError(
                    f"verify='all' keeps a copy of the stream in {tempfile.gettempdir()}, which failed: {error}. "
                    "Set TMPDIR to a folder with room for the model, or use update_weights."
                ) from None
            self._layouts.append(bucket.layout)
            yield bucket
