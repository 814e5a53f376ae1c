"""What a set of exact kernels computes, and what it guarantees.

On one kind of device, the bits of a token's result depend only on the values that the formula reads. They do not depend
on the other rows of the call, on how many there are, on strides, or on the number of ranks that split an axis.

No kernel is differentiable, changes its inputs, or makes the host wait for a GPU. Activations and weights are bf16 or
fp32, and have any strides as long as the last axis is contiguous. A call may have no rows. Results are contiguous, have
the activations' dtype unless said otherwise, and are rounded to it once.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

RANK_COUNTS = (1, 2, 4, 8)  # how many ranks may split the inner axis of a product
WIDEST_HEAD = 256  # the tiles of a wider attention head would not fit in a GPU's shared memory


class Split(NamedTuple):
    """Marks a product whose inner axis TP splits in some layout: attention's output, and an MLP's or expert's second.

    Every caller must mark the same products, also where it holds the whole axis and so passes `Split()`. A single rank
    then adds the parts of the axis in the order in which several ranks would.

    Attributes:
        group: The ranks that hold equal, consecutive parts of the axis. The call is then a collective, and all of them
            get the whole sum. Their number is one of `RANK_COUNTS`.
        scatter: Each rank gets only its own equal, consecutive part of the rows, as sequence parallelism needs.
    """

    group: dist.ProcessGroup | None = None
    scatter: bool = False

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()


class Sequences(NamedTuple):
    """Says which keys each query sees. The tensors are int32 or int64, contiguous, and on the queries' device.

    Sequence `s` has the queries from `query_edges[s]` to `query_edges[s + 1]`, which may be none. They are its last
    positions. Its key and value at position `p` are in row `key_rows[key_starts[s] + p]`. Each query sees the keys from
    position 0 to its own. No other row is read, so the rest of a pool may hold anything.

    Attributes:
        query_edges: `[sequences + 1]`, from 0 to the number of queries.
        key_starts: `[sequences]`.
        key_counts: `[sequences]`, each sequence's length, which includes its queries.
        key_rows: One-dimensional. For a paged pool it is the flattened table of every request's slots.
    """

    query_edges: Tensor
    key_starts: Tensor
    key_counts: Tensor
    key_rows: Tensor


class Linear(Protocol):
    def __call__(
        self,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        split: Split | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Return `rows @ weight.T + bias`, for `[rows, inputs]` and `[outputs, inputs]`.

        An output does not depend on the weight's other rows, so weights may be fused or sharded along that axis.

        Args:
            bias: Added once, after the sum over any ranks.
            dtype: Of the result. Logits and a router's scores are fp32.
        """


class GroupedLinear(Protocol):
    def __call__(self, rows: Tensor, weights: Tensor, ends: Tensor, *, split: Split | None = None) -> Tensor:
        """Multiply the rows from `ends[e - 1]` to `ends[e]` by `weights[e].T`.

        `ends` is int32 and on the rows' device, and its last entry is the number of rows. `split` does not scatter.
        """


class ExactKernels(NamedTuple):
    """Attributes:
    norm: `(x, weight, eps)`. RMS normalization over the last axis of `x`, which has two or more axes.
    rope_tables: `(positions, frequencies)`. For integers `[tokens]` and fp32 `[n]`, the cosine and the sine of their
        fp32 products, each fp32 `[tokens, n]`.
    rotate: `(heads, cos, sin)`. Rotates the pairs `(i, i + n)` of `[tokens, heads, 2 * n]` by those tables.
    swiglu: `(both, factors)`. `silu(gate) * up` for the two halves of `[rows, 2 * width]`, times each row's fp32 factor
        unless `factors` is None.
    softmax: `(scores)`. Over the experts, for fp32 `[tokens, experts]`. A score of `-inf` gets 0.
    sum_rows: `(values, places)`. For `[copies, width]` and int64 `[tokens, k]`, the sum of `values[places[:, j]]`, in
        fp32 and in the order of `j`.
    attention: `(query, key, value, sequences, scale)`, for `[queries, heads, width]` and twice `[rows, kv heads,
        width]`. Consecutive query heads share a kv head. Returns the output, shaped like the query, and each query's
        natural log-sum-exp of the scaled scores, fp32 `[queries, heads]`. Only backward passes read the second. A query
        gets the same bits however many of its sequence's positions are queries, and whatever other heads the call has.
    log_norm: `(logits, group)`. For fp32 `[rows, columns]`, each row's largest logit and the log of the sum of
        `exp(logit - largest)`, each fp32 `[rows]`. Unless `group` is None its ranks share the columns, and the call is
        a collective. They may hold any number of columns each, or none, so the sum must not depend on its order.
    longest: The most positions that a sequence may have.
    """

    linear: Linear
    grouped_linear: GroupedLinear
    norm: Callable[[Tensor, Tensor, float], Tensor]
    rope_tables: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    swiglu: Callable[[Tensor, Tensor | None], Tensor]
    softmax: Callable[[Tensor], Tensor]
    sum_rows: Callable[[Tensor, Tensor], Tensor]
    attention: Callable[[Tensor, Tensor, Tensor, Sequences, float], tuple[Tensor, Tensor]]
    log_norm: Callable[[Tensor, dist.ProcessGroup | None], tuple[Tensor, Tensor]]
    longest: int
