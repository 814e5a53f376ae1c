"""The exact kernels of a CPU, whose sums have no rounding error and so do not depend on their order.

Before a sum, each row is rounded to a grid that its own entries fix. The grids are so coarse that every partial sum is
a whole number of steps, at most 2^53, which float64 holds. All else is a maximum, or one IEEE operation at a time. No
library's exp, log or sine decides a bit, since those differ between a vector's lanes and its tail.

A dot product is at most the sum of one row's magnitudes times the other row's largest. So the first row's grid follows
from that sum, which an activation's outliers raise far less than they raise its largest entry.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.kernels.exact.interface import ExactKernels, Sequences, Split

_TERM_BITS = 20  # no sum has over 2^20 terms, which bounds a sequence and a vocabulary
_LEFT_BITS, _RIGHT_BITS = 30, 22  # of a product's operands; the last of the 53 is for what rounding adds to the left
_BLOCK = 1 << 17  # so many entries stay in the cache through a polynomial's passes
_QUERY_BLOCK = 128
_OUTPUT_BLOCK = 768  # a product never holds more of its weight's rows, or of its result's columns, in float64

_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(7)]
_COS, _SIN = ([(-1) ** n / math.factorial(2 * n + odd) for n in range(13)] for odd in (0, 1))
_ATANH = [2 / n for n in range(1, 17, 2)]


def _over_ranks(values: Tensor, group: dist.ProcessGroup | None, operation: dist.ReduceOp.RedOpType) -> Tensor:
    if group is not None and group.size() > 1 and values.numel():
        dist.all_reduce(values, operation, group)
    return values


def _power_above(top: Tensor) -> Tensor:
    return (top.double().view(torch.int64) & (0x7FF << 52)).view(torch.float64) * 2


def _above_largest(magnitudes: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    return _power_above(_over_ranks(magnitudes.amax(-1, keepdim=True).float(), group, dist.ReduceOp.MAX))


def _on_grid(rows: Tensor, bits: int, bound: Tensor | float) -> Tensor:
    """Round to multiples of `bound / 2^bits`, in float64. `bound` is a power of two."""
    shift = bound * (1.5 * 2.0 ** (52 - bits))
    return rows.to(torch.float64, copy=True).add_(shift).sub_(shift)  # the last bit of `shift` is one step


def _total(magnitudes: Tensor, bound: Tensor | float) -> Tensor:
    """The float64 sum of each row of numbers from 0 to `bound`."""
    return _on_grid(magnitudes, 53 - _TERM_BITS, bound).sum(-1, keepdim=True)


def _left(rows: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Round a product's first operand. The ranks of `group` share each row."""
    magnitudes = rows.abs()
    total = _over_ranks(_total(magnitudes, _above_largest(magnitudes, group)), group, dist.ReduceOp.SUM)
    return _on_grid(rows, _LEFT_BITS, _power_above(total))


def _right(rows: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    return _on_grid(rows, _RIGHT_BITS, _above_largest(rows.abs(), group))


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total.add_(coefficient).mul_(x)  # two operations, since only some machines would fuse them
    return total.add_(coefficients[0])


def _exp(x: Tensor) -> Tensor:
    """For fp32 `x <= 0`, which it overwrites. The result is exactly 0 from -88 down."""
    power = x.mul_(1 / math.log(2)).clamp_(min=-127)
    whole = power.round()
    return _polynomial(power.sub_(whole), _EXP2).mul_(whole.int().add_(127).bitwise_left_shift_(23).view(torch.float32))


def _log(x: Tensor) -> Tensor:
    """For float64."""
    fraction, power = torch.frexp(x)
    ratio = (fraction - math.sqrt(0.5)) / (fraction + math.sqrt(0.5))
    return ratio * _polynomial(ratio * ratio, _ATANH) + (power.double() - 0.5) * math.log(2)


def _row_blocks(rows: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    count = max(1, _BLOCK // max(1, rows.shape[1]))
    return zip(*(tensor.split(count) for tensor in (rows, *others)), strict=True)


def linear(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    split: Split | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    split = split or Split()
    left, output = _left(rows, split.group), rows.new_empty((len(rows), len(weight)), dtype=dtype)
    for first in range(0, len(weight), _OUTPUT_BLOCK):
        block = slice(first, first + _OUTPUT_BLOCK)
        total = _over_ranks(left @ _right(weight[block], split.group).T, split.group, dist.ReduceOp.SUM)
        output[:, block] = (total if bias is None else total.add_(bias[block])).float()
    if split.scatter and split.group is not None:
        return output.tensor_split(split.ranks)[split.group.rank()].clone()
    return output


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, *, split: Split | None = None) -> Tensor:
    split, runs = split or Split(), list(pairwise([0, *ends.tolist()]))
    busy = [expert for expert, (start, stop) in enumerate(runs) if start < stop]
    left, right = _left(rows, split.group), _right(weights if len(busy) == len(weights) else weights[busy], split.group)
    total = left.new_empty((len(rows), weights.shape[1]))
    for expert, weight in zip(busy, right, strict=True):
        torch.mm(left[slice(*runs[expert])], weight.T, out=total[slice(*runs[expert])])
    return _over_ranks(total, split.group, dist.ReduceOp.SUM).float().to(rows.dtype)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    squares = x.to(torch.float64, copy=True).square_()
    scale = _total(squares, _above_largest(squares)).mul_(1 / x.shape[-1]).add_(eps).rsqrt_()  # on a CPU, an IEEE root
    return (x * scale.float()).mul_(weight).to(x.dtype).contiguous()


def rope_tables(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    turns = (positions.float()[:, None] * frequencies).double() * (1 / math.tau)
    angles = (turns - turns.round()) * math.tau
    squares = angles * angles
    return _polynomial(squares, _COS).float(), _polynomial(squares, _SIN).mul_(angles).float()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cos, sin = heads.float().chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype).contiguous()


def swiglu(both: Tensor, factors: Tensor | None) -> Tensor:
    output = both.new_empty((len(both), both.shape[1] // 2))
    for target, gate, up, *factor in _row_blocks(output, *both.chunk(2, 1), *(() if factors is None else (factors,))):
        gate = gate.float()
        small = _exp(gate.abs().neg_())
        hidden = torch.maximum(gate, gate * small).div_(small.add_(1)).mul_(up)
        target.copy_(hidden.mul_(factor[0][:, None]) if factor else hidden)
    return output


def softmax(scores: Tensor) -> Tensor:
    powers = _exp(scores - scores.amax(1, keepdim=True))
    return (powers / _total(powers, 1.0)).float()


def sum_rows(values: Tensor, places: Tensor) -> Tensor:
    total = values[places[:, 0]].float()
    for column in places.T[1:]:
        total += values[column]
    return total.to(values.dtype)


def log_norm(logits: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
    top = logits.amax(1) if logits.shape[1] else logits.new_full((len(logits),), -torch.inf)
    top = _over_ranks(top, group, dist.ReduceOp.MAX)
    mass = torch.cat([_total(_exp(block - most[:, None]), 1.0) for block, most in _row_blocks(logits, top)])
    return top, _log(_over_ranks(mass[:, 0], group, dist.ReduceOp.SUM)).float()


class _Piece(NamedTuple):
    """Some consecutive queries of a sequence. The last of them sees `keys` keys."""

    first_query: int
    queries: int
    first_key: int
    keys: int


def _batches(sequences: Sequences, heads: int) -> Iterator[list[_Piece]]:
    """Yield pieces of like sizes, whose scores fit in a block when all are padded to the largest."""
    pieces = []
    edges, starts, counts = (one.tolist() for one in sequences[:3])
    for (start, stop), first_key, keys in zip(pairwise(edges), starts, counts, strict=True):
        if keys > 1 << _TERM_BITS:
            raise ValueError(f"On a CPU, True On-Policy mode takes {1 << _TERM_BITS} tokens at most, and not {keys}.")
        for first in range(start, stop, _QUERY_BLOCK):
            last = min(first + _QUERY_BLOCK, stop)
            pieces.append(_Piece(first, last - first, first_key, keys - (stop - last)))
    batch, most_queries = list[_Piece](), 0
    for piece in sorted(pieces, key=lambda piece: piece.keys):
        most_queries = max(most_queries, piece.queries)
        if batch and (len(batch) + 1) * heads * most_queries * piece.keys > _BLOCK:
            yield batch
            batch, most_queries = [], piece.queries
        batch.append(piece)
    if batch:
        yield batch


def attention(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float) -> tuple[Tensor, Tensor]:
    output, log_norms = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
    for batch in _batches(sequences, query.shape[1]):
        first_query, queries, first_key, keys = torch.tensor(batch).T[..., None]
        # A short piece repeats its last query, and its last key, which that query alone sees and only once.
        steps, positions = torch.arange(int(queries.max())).minimum(queries - 1), torch.arange(batch[-1].keys)
        asking, seen = first_query + steps, sequences.key_rows[first_key + positions.minimum(keys - 1)]
        is_hidden = positions > (keys - queries + steps)[..., None]
        output[asking], log_norms[asking] = _attend(query[asking], key[seen], value[seen], is_hidden, scale)
    return output, log_norms


def _attend(query: Tensor, key: Tensor, value: Tensor, is_hidden: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The operands are `[pieces, tokens, heads, width]`, and the mask is `[pieces, queries, keys]`."""
    query = query.unflatten(2, (key.shape[2], -1)).permute(0, 2, 3, 1, 4).contiguous()
    key, value = key.transpose(1, 2).contiguous(), value.transpose(1, 2).contiguous()
    shape = query.shape[2:4]  # the query heads of one kv head, and the queries
    scores = (_left(query).flatten(2, 3) @ _right(key).mT).float().mul_(scale)
    scores.unflatten(2, shape).masked_fill_(is_hidden[:, None, None], -torch.inf)
    top = scores.amax(-1, keepdim=True)
    powers = _exp(scores.sub_(top))
    mass = _total(powers, 1.0)
    # A grid for a column of values would depend on later tokens. So each token has its own, and its weight carries it.
    units = _above_largest(value.abs()).clamp_(min=2.0**-100)
    shares = _left(powers.mul_(units.float().mT))
    output = (shares @ _on_grid(value, _RIGHT_BITS, units).div_(units)).div_(mass).float().to(query.dtype)
    output, log_norms = (
        one.unflatten(2, shape).flatten(1, 2).transpose(1, 2) for one in (output, top + mass.log().float())
    )
    return output, log_norms[..., 0]


GRID_KERNELS = ExactKernels(
    linear, grouped_linear, norm, rope_tables, rotate, swiglu, softmax, sum_rows, attention, log_norm, 1 << _TERM_BITS
)
