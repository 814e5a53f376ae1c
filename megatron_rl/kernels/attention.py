"""Causal attention over a pack with shared prefixes. Every attention kernel computes the same function.

Queries are this CP rank's, `[own tokens, heads, dim]`. Keys and values are the pack's, `[tokens, kv heads, dim]`.
`window` is how many keys of its own sequence a query sees, itself included. `sinks` has a logit for each query head,
which joins the softmax and has no value.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from megatron_rl.kernels.tiled_attention import tiled_attention
from megatron_rl.packing.pack import Span


def sdpa_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[Span],
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """One call of torch's attention per span, on any device. On CUDA that is a fused kernel with no mask tensor.

    torch's attention has no sinks, and would need a mask for a window, so those are computed in tiles.
    """
    if window is not None or sinks is not None:
        return tiled_attention(query, key, value, spans, scale, window=window, sinks=sinks)
    if query.dtype == torch.float32:  # the only fused fp32 kernel has no grouped-query form
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    # Split each tensor once. The backward pass of a slice would fill a whole tensor with zeros for every span.
    seen = [[*span.prefixes, span.keys] for span in spans]
    edges = sorted({0, len(key), *(edge for parts in seen for part in parts for edge in (part.start, part.stop))})
    place = {edge: at for at, edge in enumerate(edges)}
    keys, values = (tensor.split([stop - start for start, stop in pairwise(edges)]) for tensor in (key, value))
    outputs = []
    for rows, parts in zip(query.split([span.queries.stop - span.queries.start for span in spans]), seen, strict=True):
        chosen = [at for part in parts for at in range(place[part.start], place[part.stop])]
        q, k, v = map(heads_first, (rows, *(torch.cat([pieces[at] for at in chosen]) for pieces in (keys, values))))
        mask = causal_lower_right(0, 0)  # with the real lengths it would reserve host memory for their product
        mask.seq_len_q, mask.seq_len_kv = q.shape[2], k.shape[2]
        output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]
