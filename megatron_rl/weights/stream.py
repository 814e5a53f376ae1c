"""Update SGLang servers from a plain stream of buckets, in this process alone."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from megatron_rl.errors import InputError, RolloutError
from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.checks import check_server, check_shapes
from megatron_rl.weights.server import Server, each
from megatron_rl.weights.transports.http import Http
from megatron_rl.weights.update import Report, Request


def load_stream(request: Request, buckets: Iterable[Mapping[str, Tensor]], version: int) -> Report:
    servers, transport = request.servers, Http(torch.device("cpu"))
    each(servers, check_server)
    each(servers, Server.pause)
    transport.begin(servers, request)
    shapes: dict[str, torch.Size] = {}
    sent = 0
    try:
        for tensors in filter(None, buckets):
            shapes |= (own := {name: tensor.shape for name, tensor in tensors.items()})
            check_shapes(own, request.shapes, whole=False)
            layout = Layout({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
            buffer = transport.allocate(layout.nbytes)
            for name, view in layout.views(buffer).items():
                view.copy_(tensors[name].detach())
            transport.send(servers, Bucket(layout, buffer))()
            sent += layout.nbytes
        check_shapes(shapes, request.shapes, whole=True)
    except InputError as error:
        raise RolloutError(f"{error} The servers stay paused, with a part of the update.") from None
    finally:
        transport.close()
    transport.end(servers)
    for step in (Server.flush_cache, lambda server: server.set_weight_version(str(version)), Server.unpause):
        each(servers, step)
    return Report(version=version, urls=[server.url for server in servers], adapter=None, sent_bytes=sent)
