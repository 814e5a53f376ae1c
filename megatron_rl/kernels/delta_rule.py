"""The gated delta rule, for the segments of one level of the prefix tree.

A head's state `S` is a matrix. For each token, `S <- exp(decay) S`, then `S <- S + strength k (v - k S)`, and the
output is `q S / sqrt(key dim)`. The query `q` and the key `k` are first scaled to length 1.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.lineage import CHUNK, Level

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Level], tuple[Tensor, Tensor | None]]


def fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, states: Tensor | None, level: Level
) -> tuple[Tensor, Tensor | None]:
    """`delta_rule` by flash-linear-attention's Triton kernels."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, last = chunk_gated_delta_rule(
        *(operand[None] for operand in (query, key, value, decay, strength)),
        initial_state=states,
        output_final_state=level.continued,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=level.edges,
        cu_seqlens_cpu=level.host_edges,
        chunk_indices=level.chunks,  # it would copy its own to the device, and wait for that
        chunk_size=CHUNK,
    )
    return output.squeeze(0), last


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, states: Tensor | None, level: Level
) -> tuple[Tensor, Tensor | None]:
    """Return the outputs and the last states.

    Within a chunk of tokens, the updates solve one triangular system. One step takes the n-th chunk of every segment.

    Args:
        query, key: `[tokens, key heads, key dim]`.
        value: `[tokens, value heads, value dim]`. Each key head serves a run of the value heads.
        decay, strength: `[tokens, value heads]`, in fp32.
        states: `[segments, value heads, key dim, value dim]` in fp32, or None for zeros.
    """
    steps = _Steps(level, value.device)
    q, k = (steps.chunks(_unit(x.float())) for x in (query, key))
    q, k = (x[:, :, None].expand(-1, -1, value.shape[1] // key.shape[1], -1, -1).flatten(1, 2) for x in (q, k))
    v, rates, strengths = (steps.chunks(x.float()) for x in (value, decay[..., None], strength[..., None]))
    q, kept = q * key.shape[-1] ** -0.5, rates.cumsum(2).exp()  # what is left of the chunk's first state
    # From token j to token i. The difference of two running sums would lose digits, above all in the decay's gradient.
    fade = rates.expand(-1, -1, -1, steps.size).tril(-1).cumsum(2).exp().tril()
    overlaps, wanted = strengths * fade * (k @ k.mT), strengths * torch.cat([v, k * kept], -1)
    writes = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    fresh, recalled = writes.split([v.shape[-1], k.shape[-1]], -1)
    parts = fresh, recalled, q * kept, fade * (q @ k.mT), k * fade[:, :, -1:].mT, kept[:, :, -1:]

    shape = len(steps.ranking), v.shape[1], k.shape[-1], v.shape[-1]
    state = v.new_zeros(shape) if states is None else states.index_select(0, steps.ranking)
    outputs, ended = [], []
    for new, recall, asking, local, keys, remaining in zip(*(x.split(steps.counts) for x in parts), strict=True):
        if len(new) < len(state):
            state, last = state.split([len(new), len(state) - len(new)])
            ended.append(last)
        update = new - recall @ state
        outputs.append(asking @ state + local @ update)
        state = remaining * state + keys.mT @ update
    last = torch.cat([state, *reversed(ended)]).index_select(0, steps.ranking.argsort())
    return steps.tokens(torch.cat(outputs)).to(value.dtype), last


class _Steps:
    """A level's chunks: the first of every segment, then the second, and so on.

    Attributes:
        size: The tokens in a chunk. A segment's last chunk is filled with zeros, which leave the state as it is.
        ranking: The segments, longest first, so that those which have ended are always the last ones.
        counts: The chunks in each step.
    """

    def __init__(self, level: Level, place: torch.device) -> None:
        edges = level.host_edges.tolist()
        spans = [range(start, stop) for start, stop in pairwise(edges)]
        ranking = sorted(range(len(spans)), key=lambda segment: -len(spans[segment]))
        longest = len(spans[ranking[0]])
        self.size = min(CHUNK, longest)
        steps = [[spans[n][done:] for n in ranking if done < len(spans[n])] for done in range(0, longest, self.size)]
        self.counts = [len(step) for step in steps]
        starts, stops = torch.tensor([(rest.start, rest.stop) for step in steps for rest in step]).T
        places = starts[:, None] + torch.arange(self.size)
        places = places.where(places < stops[:, None], edges[-1]).flatten()
        on_host = torch.tensor(ranking), places, places.argsort()[: edges[-1]]
        self.ranking, self._places, self._real = (index.to(place, non_blocking=True) for index in on_host)

    def chunks(self, rows: Tensor) -> Tensor:
        """From `[tokens, heads, dim]`, return `[chunks, heads, size, dim]`."""
        padded = F.pad(rows, (0, 0, 0, 0, 0, 1)).index_select(0, self._places)
        return padded.unflatten(0, (-1, self.size)).transpose(1, 2).contiguous()

    def tokens(self, chunks: Tensor) -> Tensor:
        return chunks.transpose(1, 2).flatten(0, 1).index_select(0, self._real)


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
