"""The two kernels of `intel_amx`, which is SGLang's attention backend for CPUs.

Its fallback, `torch_native`, takes no sinks. It also ignores the keys and values that it is given, and reads the cache
instead. In MLA's prefill the cache holds the latents, so that fails or, if the widths happen to fit, is silently wrong.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float, window: int, sinks: Tensor | None) -> Tensor:
    """All are `[tokens, heads, width]`, and the queries are the last tokens. A `window` of 0 is none."""
    if cap:
        raise NotImplementedError("A CPU serves no model that caps its attention scores.")
    back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    seen = (back >= 0) & (back < (window if window > 0 else len(k)))
    q, k, v = (one.to(q.dtype).transpose(0, 1)[None] for one in (q, k, v))
    if sinks is not None:  # one more key, whose score is the sink and whose value is zero
        k, v = (F.pad(one, (0, 0, 0, 1)) for one in (k, v))
        scores = torch.where(seen, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        seen = torch.cat([scores, sinks[:, None, None].expand(-1, len(back), 1)], -1).to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def _prefill(q: Tensor, k: Tensor, v: Tensor, output: Tensor, keys: Tensor, values: Tensor, *batch: Any) -> None:
    """The new tokens' keys and values are `k` and `v`. Only those of a cached prefix come from `keys` and `values`."""
    _, _, table, rows, lengths, counts, starts, _, scale, cap, is_cross, window, _, sinks, tree, is_causal = batch
    if is_cross or not is_causal or tree is not None:
        raise NotImplementedError("A CPU serves only causal attention, without speculation.")
    k, v = (one.reshape(len(q), -1, width) for one, width in ((k, q.shape[-1]), (v, output.shape[-1])))
    for row, length, count, start in zip(*(one.tolist() for one in (rows, lengths, counts, starts)), strict=True):
        new, cached = slice(start, start + count), table[row, : length - count]
        both = (
            torch.cat([old[cached], own[new]]) if len(cached) else own[new] for old, own in ((keys, k), (values, v))
        )
        output[new] = _attend(q[new], next(both), next(both), scale, cap, window, sinks)


def _decode(q: Tensor, keys: Tensor, values: Tensor, *batch: Any) -> None:
    _, _, output, k, v, slots, _, table, rows, lengths, scale, cap, _, window, _, sinks = batch
    keys[slots], values[slots] = k.reshape(-1, *keys.shape[1:]), v.reshape(-1, *values.shape[1:])
    for at, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        cached = table[row, :length]
        output[at] = _attend(q[at, None], keys[cached], values[cached], scale, cap, window, sinks)[0]


def install() -> None:
    from sglang.srt.arg_groups import attention_hook

    vars(torch.ops.sgl_kernel).update(extend_attention_cpu=_prefill, decode_attention_cpu=_decode)
    attention_hook._attention_backend_platform_fallbacks = lambda flags: {}  # it falls back for want of these two
