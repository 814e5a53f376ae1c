"""What a weight sync is compared with. Both ranks call each function, which returns its seconds on rank 0."""

import copy
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl import MegatronWorker
from megatron_rl.rollout.sglang.server import Server
from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.transports import ProcessGroup, SharedMemory
from megatron_rl.weights.update import Request, SyncOptions


def timed(function: Callable[[], object]) -> float:
    dist.barrier()
    started = time.perf_counter()
    function()
    dist.barrier()
    return time.perf_counter() - started


def in_session(server: Server, send: Callable[[], object]) -> None:
    """Wrap the sending in the calls that any sync must make."""
    for step in (server.pause, server.begin_update) if dist.get_rank() == 0 else ():
        step()
    send()
    for step in (server.end_update, server.flush_cache, server.unpause) if dist.get_rank() == 0 else ():
        step()


def raw_broadcast(sizes: list[int]) -> Callable[[], float]:
    """The same bytes from rank 0 to rank 1, between buffers that are ready."""
    buffer = torch.ones(max(sizes), dtype=torch.uint8)
    return lambda: timed(lambda: [dist.broadcast(buffer[:size], 0) for size in sizes])


def server_load(worker: MegatronWorker, server: Server, bucket_bytes: int) -> tuple[Callable[[], float], list[int]]:
    """The server loads buckets that already lie in shared memory. Also return their sizes."""
    transport, buckets = SharedMemory(torch.device("cpu")), []
    transport.check(Request(servers=[server], options=SyncOptions(), model_folder=Path(server.facts["model_path"])))
    transport.route({server.url: [None] * server.ranks})
    for tensors in worker.export_weights(bucket_bytes=bucket_bytes):
        layout = Layout({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        buckets.append(Bucket(layout, transport.allocate(layout.nbytes)))
        for name, view in layout.views(buckets[-1].buffer).items():
            view.copy_(tensors[name])

    def send() -> None:
        for bucket in buckets:
            transport.share([server], bucket, None)
            if dist.get_rank() == 0:
                transport.send([server], bucket)()

    return lambda: timed(lambda: in_session(server, send)), [bucket.layout.nbytes for bucket in buckets]


class _UnderEngineNames(torch.nn.Module):
    """mbridge knows a model's parameters only by the names that Transformer Engine gives them."""

    def __init__(self, chunk: Any) -> None:
        super().__init__()
        self.chunk, self.decoder = chunk, chunk.decoder

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return dict(self.named_parameters())

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        for name, parameter in self.chunk.named_parameters():
            name = name.replace("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight")
            if not self.chunk.config.num_moe_experts:
                name = name.replace("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
            yield re.sub(r"local_experts\.(\d+)\.(linear_fc\d)\.weight", r"\2.weight\1", name), parameter


def mbridge_export(worker: MegatronWorker) -> Callable[[], Iterator[tuple[str, Tensor]]]:
    from mbridge.core.bridge import _MODEL_REGISTRY

    policy = worker._training.models.policy
    hf = copy.copy(policy.family.hf)
    vars(hf)["rope_theta"] = hf.rope_parameters["rope_theta"]
    bridge = _MODEL_REGISTRY[hf.model_type](hf, dtype=policy.pretrained.dtype)
    if hf.tie_word_embeddings:
        bridge._DIRECT_MAPPING = {**bridge._DIRECT_MAPPING, "output_layer.weight": "model.embed_tokens.weight"}

    def export() -> Iterator[tuple[str, Tensor]]:
        with mock.patch.object(torch.cuda, "current_device", return_value="cpu"), torch.no_grad():
            yield from bridge.export_weights([_UnderEngineNames(chunk) for chunk in worker.model_chunks])

    return export


def per_tensor_sync(export: Callable[[], Iterator[tuple[str, Tensor]]], server: Server) -> Callable[[], float]:
    """mbridge's export, with a request and a broadcast for each tensor."""
    transport = ProcessGroup(torch.device("cpu"))
    transport.route({server.url: [None] * server.ranks})

    def send() -> None:
        for name, tensor in export():
            if dist.get_rank() == 0:
                layout = Layout({name: (tensor.shape, tensor.dtype)})
                transport.send([server], Bucket(layout, tensor.detach().contiguous().flatten().view(torch.uint8)))()

    return lambda: timed(lambda: in_session(server, send))
