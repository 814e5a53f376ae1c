"""The bytes travel inside the request. It needs no set-up and works between any devices, but copies them four times."""

import base64
import pickle
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from megatron_rl.weights.bucket import Bucket, Entry
from megatron_rl.weights.transports.base import Transport, Wait
from megatron_rl.weights.update import Endpoint


class Http(Transport):
    def can_route(self, server: Endpoint) -> bool:
        return True

    def send(self, servers: Sequence[Endpoint], bucket: Bucket) -> Wait:
        shares = self.shares
        payloads = {share: _payload(bucket.select(share)) for share in {one for s in servers for one in shares[s.url]}}
        return self._in_background(
            servers, lambda server: post_bucket(server, [payloads[share] for share in shares[server.url]])
        )


def _payload(bucket: Bucket) -> bytes:
    # A view would pickle with all of its buffer.
    return pickle.dumps(flattened_bucket(bucket.layout.entries, bucket.buffer.clone()))


def flattened_bucket(entries: Sequence[Entry], buffer: Any) -> dict[str, Any]:
    """SGLang reads its records by attribute, and unpickles this class where it would refuse one of ours."""
    records = [
        SimpleNamespace(
            name=name, shape=torch.Size(shape), dtype=dtype, start_idx=start, end_idx=end, numel=end - start
        )
        for name, shape, dtype, start, end in entries
    ]
    return {"flattened_tensor": buffer, "metadata": records}


def encode(payloads: Sequence[bytes]) -> list[str]:
    return [base64.b64encode(payload).decode() for payload in payloads]


def post_bucket(server: Endpoint, payloads: Sequence[bytes]) -> None:
    """`payloads` has a pickled bucket for each of the server's ranks."""
    body = {"serialized_named_tensors": encode(payloads), "load_format": "flattened_bucket", "flush_cache": False}
    server.call("/update_weights_from_tensor", body)
