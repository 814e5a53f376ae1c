"""Log-probs and entropy from hidden states, over a vocabulary that is sharded across TP ranks.

Logits exist only for one chunk of tokens at a time, in fp32. The backward pass starts from the last chunk, and computes
the others again. Rows that pad the vocabulary are never read, so they take no probability and get no gradient.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.exact.interface import ExactKernels
from megatron_rl.kernels.exact.logprobs import apply_temperature, normalized
from megatron_rl.kernels.sets import CPU_KERNELS, KernelSet


@dataclass(frozen=True, kw_only=True)
class Head:
    """This rank's rows of an output layer.

    Attributes:
        weight: `[rows, hidden]`, the same shape on every rank of `group`.
        vocab_size: The real vocabulary, without padding.
        lora: Factors `[rank, hidden]` and `[rows, rank]`, whose product counts as part of the weight.
        bias: `[rows]`, added to the logits.
        cap: If not 0, a logit `z` becomes `cap * tanh(z / cap)` before the temperature divides it.
        gradient_buffers: By parameter, the backend's fp32 sum to which its gradient is added. autograd then gets none.
        uses: The live calls of this head, and of the copies that `replace` makes. Only the latest holds a chunk.
    """

    weight: Tensor
    vocab_size: int
    temperature: float
    chunk_tokens: int
    group: dist.ProcessGroup | None = None
    lora: tuple[Tensor, Tensor] | None = None
    bias: Tensor | None = None
    cap: float = 0.0
    kernels: KernelSet = CPU_KERNELS
    gradient_buffers: Mapping[Tensor, Tensor] = field(default_factory=dict)
    uses: WeakSet["Logits"] = field(default_factory=WeakSet)

    @property
    def first_id(self) -> int:
        return len(self.weight) * (0 if self.group is None else self.group.rank())

    @property
    def real_rows(self) -> int:
        return max(0, min(len(self.weight), self.vocab_size - self.first_id))

    def scores(self, hidden: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probs of `ids` (`[tokens, k]`) and the entropy (`[tokens]`), the same on every rank.

        The gradient of `hidden` is this rank's share: the caller sums it over the group.
        """
        return _Scores.apply(ids, self, True, *self.terms(hidden))

    def logprobs(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """`scores` without the work for the entropy."""
        return _Scores.apply(ids, self, False, *self.terms(hidden))[0]

    def terms(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Return inputs and their weights in turn. The logits are the sum of the pairs' products."""
        lora = () if self.lora is None else (F.linear(hidden, self.lora[0]), self.lora[1])
        bias = () if self.bias is None else (hidden.new_ones((len(hidden), 1)), self.bias[:, None])
        return hidden, self.weight, *lora, *bias

    def operand(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.kernels.head_dtype or tensor.dtype)

    def log_norm(self, logits: Tensor) -> Tensor:
        """Return each row's log-sum-exp over this rank's columns."""
        if not self.real_rows:
            return logits.new_full((len(logits),), -torch.inf)
        top, mass, _ = self.kernels.head.moments(logits, False)
        return top + mass.log()

    def gather(self, values: Tensor) -> Tensor:
        """Stack every rank's `values` along a new first axis."""
        if self.group is None or self.group.size() == 1:
            return values[None]
        stacked = values.new_empty((self.group.size(), *values.shape))
        if values.numel():
            dist.all_gather(list(stacked), values.contiguous(), group=self.group)
        return stacked


class Logits:
    """One call's logits over this rank's real rows, which may be none. Each chunk overwrites the one before.

    Attributes:
        cap_slope: The derivative of the head's cap, at the chunk that `backward` has just yielded.
    """

    def __init__(self, head: Head, terms: Sequence[Tensor]) -> None:
        self.head, self.hidden = head, terms[0].detach()
        self.pairs = [(inputs.detach(), weight) for inputs, weight in zip(terms[::2], terms[1::2], strict=True)]
        # The short chunk comes first, so that the one which is kept is full.
        stops = reversed(range(len(self.hidden), 0, -head.chunk_tokens))
        self._chunks = [slice(max(stop - head.chunk_tokens, 0), stop) for stop in stops]
        self._last: Tensor | None = None
        self.cap_slope: Tensor | None = None
        for earlier in head.uses:
            earlier._last = None
        head.uses.add(self)

    def forward(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's rows and logits. What the caller leaves in the last chunk, `backward` may yield again."""
        buffer = self._new_buffer()
        yield from self._computed(self._chunks, buffer)
        self._last = None if self.head.cap else buffer  # the cap's slope needs logits that no caller has changed

    def exact_forward(self, exact: ExactKernels, norms: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """`forward` on the exact kernels, which also writes the two results of `log_norm` to `norms`. A collective.

        It yields nothing on a rank without real rows.
        """
        head, [(hidden, weight)] = self.head, self.pairs
        assert not head.cap
        buffer = self._new_buffer()
        for rows in self._chunks:
            logits = buffer[: rows.stop - rows.start]
            if head.real_rows:
                logits.copy_(exact.linear(hidden[rows], weight[: head.real_rows], dtype=torch.float32))
            norms[:, rows] = torch.stack(exact.log_norm(apply_temperature(logits, head.temperature), head.group))
            if head.real_rows:
                yield rows, logits
        self._last = buffer

    def backward(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield the chunks in reverse, for the caller to overwrite. A second backward pass computes them all."""
        chunks, last, self._last = self._chunks[::-1], self._last, None
        if last is not None and chunks:
            yield chunks.pop(0), last
        for rows, logits in self._computed(chunks, self._new_buffer() if last is None else last):
            if self.head.cap:
                self.cap_slope = (logits * (self.head.temperature / self.head.cap)).square_().neg_().add_(1)
            yield rows, logits
        self.cap_slope = None

    def _new_buffer(self) -> Tensor:
        rows = min(len(self.hidden), self.head.chunk_tokens)
        return self.hidden.new_empty((rows, self.head.real_rows), dtype=torch.float32)

    def _computed(self, chunks: list[slice], buffer: Tensor) -> Iterator[tuple[slice, Tensor]]:
        if not chunks:
            return
        head = self.head
        pairs = [(inputs, head.operand(weight[: head.real_rows])) for inputs, weight in self.pairs]
        for rows in chunks:
            logits = buffer[: rows.stop - rows.start]
            for at, (inputs, weight) in enumerate(pairs):
                head.kernels.add_product(
                    logits, head.operand(inputs[rows]), weight.T, keep=at > 0, factor=1 / head.temperature
                )
            if head.cap:
                logits.mul_(head.temperature / head.cap).tanh_().mul_(head.cap / head.temperature)
            yield rows, logits


class HeadGradients:
    """Turns each chunk's gradient of the logits into the gradients of the head's `terms`."""

    def __init__(self, logits: Logits) -> None:
        self._head, self._logits = logits.head, logits
        self._pairs = [_PairGradients(logits.head, *pair) for pair in logits.pairs]

    def add(self, rows: slice, logits_grad: Tensor) -> None:
        """`logits_grad` is with respect to the logits before the temperature divides them."""
        if self._logits.cap_slope is not None:
            logits_grad.mul_(self._logits.cap_slope)
        logits_grad = logits_grad.to(self._head.kernels.head_dtype or self._head.weight.dtype)
        for pair in self._pairs:
            pair.add(rows, logits_grad)

    def result(self) -> list[Tensor | None]:
        return [gradient for pair in self._pairs for gradient in pair.result()]


class _PairGradients:
    """Those of one input and its weight. What a tied embedding adds still reaches the buffer through autograd."""

    def __init__(self, head: Head, hidden: Tensor, weight: Tensor) -> None:
        self._head, self._hidden = head, hidden
        self._weight = head.operand(weight[: head.real_rows])
        self._hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        self._total = self._weight_grad = None
        # The last is false under `torch.autograd.grad`, whose result must not become part of the step.
        if weight.requires_grad and weight in head.gradient_buffers and torch.autograd._is_checkpoint_valid():
            self._total = head.gradient_buffers[weight]
        elif weight.requires_grad:
            self._total = self._weight_grad = torch.zeros_like(weight, dtype=torch.float32)

    def add(self, rows: slice, logits_grad: Tensor) -> None:
        add_product = self._head.kernels.add_product
        add_product(self._hidden_grad[rows], logits_grad, self._weight)
        if self._total is not None:
            add_product(self._total[: self._head.real_rows], logits_grad.T, self._head.operand(self._hidden[rows]))

    def result(self) -> tuple[Tensor, Tensor | None]:
        weight_grad = None if self._weight_grad is None else self._weight_grad.to(self._head.weight.dtype)
        return self._hidden_grad.to(self._hidden.dtype), weight_grad


def own_columns(head: Head, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids as columns of this rank's logits (0 where they are another rank's), and which are its own."""
    columns = ids - head.first_id
    mine = (columns >= 0) & (columns < head.real_rows)
    return columns * mine, mine


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, head: Head, with_entropy: bool, *terms: Tensor) -> tuple[Tensor, Tensor | None]:
        columns, mine = own_columns(head, ids)
        # Per token: the three moments, and then the ids' logits.
        stats = ids.new_zeros((len(ids), 3 + ids.shape[1]), dtype=torch.float32)
        stats[:, 0] = torch.finfo(torch.float32).min
        ctx.logits, exact = Logits(head, terms), head.kernels.exact
        if exact:
            chunks = ctx.logits.exact_forward(exact, exact_norms := stats.new_empty((2, len(ids))))
        else:
            chunks = ctx.logits.forward() if head.real_rows else ()
        for rows, logits in chunks:
            stats[rows, :3] = head.kernels.head.moments(logits, with_entropy).T
            stats[rows, 3:] = logits.gather(1, columns[rows]) * mine[rows]

        stats = head.gather(stats)  # [ranks, tokens, 3 + k]
        top = stats[..., 0].amax(0)
        shift = stats[..., 0] - top
        mass = stats[..., 1] * shift.exp()
        total = mass.sum(0)
        entropy = total.log() - (stats[..., 2] * shift.exp() + shift * mass).sum(0) / total if with_entropy else None
        picked = stats[..., 3:].sum(0)  # all ranks but one add 0
        logprobs = normalized(picked, *(exact_norms if exact else (top, total.log())))

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids, top + total.log(), entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, logprobs_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        ids, log_norm, entropy = ctx.saved_tensors
        head: Head = ctx.logits.head
        columns, mine = own_columns(head, ids)
        # d logprob[y] / dz = onehot(y) - p, and d entropy / dz = -p (log p + entropy).
        picked = log_norm.new_zeros(ids.shape) if logprobs_grad is None else logprobs_grad / head.temperature
        slope = None if entropy_grad is None else -entropy_grad / head.temperature
        factor = -picked.sum(1) if slope is None else slope * entropy - picked.sum(1)
        gradients = HeadGradients(ctx.logits)
        for rows, logits in ctx.logits.backward() if head.real_rows else ():
            head.kernels.head.softmax_gradient(
                logits, log_norm[rows], factor[rows], None if slope is None else slope[rows]
            )
            gradients.add(rows, logits.scatter_add_(1, columns[rows], picked[rows] * mine[rows]))
        return None, None, None, *gradients.result()
