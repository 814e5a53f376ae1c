"""The bytes travel inside the request. It needs no set-up and works between any devices, but copies them four times."""

import base64
import pickle
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.transports.base import Transport, Wait
from megatron_rl.weights.update import Endpoint


class Http(Transport):
    def send(self, servers: Sequence[Endpoint], bucket: Bucket) -> Wait:
        # A view would pickle with all of its buffer.
        payload = pickle.dumps(flattened_bucket(bucket.layout, bucket.buffer.clone()))
        return self._in_background(servers, lambda server: post_bucket(server, [payload] * server.ranks))


def flattened_bucket(layout: Layout, buffer: Any) -> dict[str, Any]:
    """SGLang reads its records by attribute, and unpickles this class where it would refuse one of ours."""
    records = [
        SimpleNamespace(
            name=name, shape=torch.Size(shape), dtype=dtype, start_idx=start, end_idx=end, numel=end - start
        )
        for name, shape, dtype, start, end in layout.entries
    ]
    return {"flattened_tensor": buffer, "metadata": records}


def encode(payloads: Sequence[bytes]) -> list[str]:
    return [base64.b64encode(payload).decode() for payload in payloads]


def post_bucket(server: Endpoint, payloads: Sequence[bytes]) -> None:
    """`payloads` has a pickled bucket for each of the server's ranks."""
    body = {"serialized_named_tensors": encode(payloads), "load_format": "flattened_bucket", "flush_cache": False}
    server.call("/update_weights_from_tensor", body)
