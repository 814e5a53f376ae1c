"""Mamba-2's recurrence over one level of the prefix tree, in torch and on flash-linear-attention's kernels.

For each token, a head's state becomes `S = exp(decay) S + key^T value`, and its output is `query S`. Both forms take:

    query, key: `[tokens, groups, state size]`. The heads of a group share them.
    value: `[tokens, heads, width]`.
    decay: `[tokens, heads]` in fp32, at most 0.
    first: The segments' first states, `[segments, heads, state size, width]` in fp32, or None for zeros.

They return the outputs, and the segments' last states if the level is continued.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.lineage import CHUNK, Level

StateSpace = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, Level], tuple[Tensor, Tensor | None]]


def chunked_state_space(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, first: Tensor | None, level: Level
) -> tuple[Tensor, Tensor | None]:
    """Within a chunk it is attention with a fading mask. Only the states go from chunk to chunk."""
    (segments, numbers), groups = level.chunks.T, query.shape[1]
    size = min(CHUNK, int(level.host_edges.diff().max()))
    places = (level.edges[segments] + numbers * CHUNK)[:, None] + torch.arange(size, device=value.device)
    places = places.where(places < level.edges[segments + 1, None], len(value)).flatten()

    def chunked(rows: Tensor) -> Tensor:  # [chunks, groups, heads in a group, tokens, width]
        rows = F.pad(rows.float(), (0, 0, 0, 0, 0, 1)).index_select(0, places)  # zeros leave a state as it is
        return rows.unflatten(0, (-1, size)).transpose(1, 2).unflatten(1, (groups, -1))

    queries, keys, values, decays = map(chunked, (query, key, value, decay[..., None]))
    # From token j to token i. The difference of two running sums would lose digits, above all in the decay's gradient.
    fades = decays.expand(*decays.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    kept = decays.cumsum(-2).exp()  # of the state before the chunk
    written = keys.mT @ (fades[..., -1:, :].mT * values)

    steps, before, last = zip(kept[..., -1:, :], written, strict=True), [], []
    for segment, length in enumerate(level.host_edges.diff().tolist()):
        state = written.new_zeros(written.shape[1:]) if first is None else first[segment].unflatten(0, (groups, -1))
        for _ in range(0, length, CHUNK):
            before.append(state)
            share, update = next(steps)
            state = share * state + update
        last.append(state.flatten(0, 1))
    outputs = (fades * (queries @ keys.mT)) @ values + kept * (queries @ torch.stack(before))
    outputs = outputs.flatten(1, 2).transpose(1, 2).flatten(0, 1).index_select(0, places.argsort()[: len(value)])
    return outputs.to(value.dtype), torch.stack(last) if level.continued else None


class FlashPasses(torch.autograd.Function):
    """Calls the two passes of `chunk_simple_gla`.

    That function itself would keep a copy of the query and the key for every head, which takes several times as much
    memory as the values. It would also make the host wait for its index of the chunks.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, first: Tensor | None, level: Level
    ) -> tuple[Tensor, Tensor | None]:
        from fla.ops.simple_gla.chunk import chunk_simple_gla_fwd
        from fla.ops.utils import chunk_local_cumsum

        value, decay = value.contiguous(), decay.contiguous()
        ages = chunk_local_cumsum(decay[None], scale=1 / math.log(2), **_index(level))  # the passes use powers of 2
        ctx.save_for_backward(query, key, value, ages, first)
        ctx.level = level
        options = {"scale": 1.0, "initial_state": first, "output_final_state": level.continued}
        outputs, last = chunk_simple_gla_fwd(*_by_head(query, key, value), ages, **options, **_index(level))
        return outputs[0], last

    @staticmethod
    def backward(ctx: Any, grad: Tensor, last_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        from fla.ops.simple_gla.chunk import chunk_simple_gla_bwd
        from fla.ops.utils import chunk_local_cumsum

        (query, key, value, ages, first), index = ctx.saved_tensors, _index(ctx.level)
        grads = {"do": grad.contiguous()[None], "dht": None if last_grad is None else last_grad.contiguous()}
        *shared_grads, value_grad, ages_grad, first_grad = chunk_simple_gla_bwd(
            *_by_head(query, key, value), ages, g_gamma=None, initial_state=first, scale=1.0, **grads, **index
        )
        query_grad, key_grad = (one[0].unflatten(1, (query.shape[1], -1)).sum(2) for one in shared_grads)
        decay_grad = chunk_local_cumsum(ages_grad, reverse=True, **index)
        return query_grad, key_grad, value_grad[0], decay_grad[0], first_grad, None


def _index(level: Level) -> dict[str, Any]:
    return {"cu_seqlens": level.edges, "chunk_indices": level.chunks, "chunk_size": CHUNK}


def _by_head(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """As a batch of one sequence. The kernels read no strides."""
    shape = (-1, -1, value.shape[1] // query.shape[1], -1)
    return [*(one[:, :, None].expand(shape).contiguous().flatten(1, 2)[None] for one in (query, key)), value[None]]
