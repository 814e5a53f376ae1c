"""An attention backend that runs the exact kernel straight on SGLang's KV pool, for prefill and decoding alike."""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch import Tensor

from megatron_rl.kernels.exact.choice import choose_exact_kernels
from megatron_rl.kernels.exact.interface import Sequences


class ExactAttention(TorchNativeAttnBackend):
    """The base class writes the new keys and values to the pool, and then calls `_attend` by one of its two names."""

    def init_forward_metadata(self, batch: Any) -> None:
        super().init_forward_metadata(batch)
        table, lengths = self.req_to_token_pool.req_to_token, batch.seq_lens
        if batch.forward_mode.is_decode():
            edges = torch.arange(len(lengths) + 1, device=lengths.device)
        else:
            edges = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
        starts = batch.req_pool_indices.long() * table.shape[1]
        self.forward_metadata = Sequences(edges, starts, lengths.contiguous(), table.view(-1))

    def _attend(
        self, query: Tensor, output: Tensor, keys: Tensor, values: Tensor, *_: Any, scaling: float, **__: Any
    ) -> None:
        output.copy_(
            choose_exact_kernels(query.device).attention(query, keys, values, self.forward_metadata, scaling)[0]
        )

    _run_sdpa_forward_extend = _run_sdpa_forward_decode = _attend
