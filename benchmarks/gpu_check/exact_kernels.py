"""True On-Policy mode's kernels: how many results change with the form of a call, and how far they are from fp64."""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.exact.choice import choose_exact_kernels
from megatron_rl.kernels.exact.experts import choose_experts, expert_factors, run_experts
from megatron_rl.kernels.exact.interface import RANK_COUNTS, ExactKernels, Sequences, Split
from megatron_rl.kernels.exact.logprobs import log_softmax


class Sizes(NamedTuple):
    """`lengths` are those of the sequences that attend, and `tokens` is the number of rows for all other kernels."""

    tokens: int
    hidden: int
    mlp: int
    vocabulary: int
    experts: int
    top_k: int
    expert_width: int
    heads: int
    kv_heads: int
    head_width: int
    lengths: tuple[int, ...]


# Qwen3-14B, whose widths are no powers of two, with the experts of Qwen3-30B-A3B.
REAL = Sizes(1000, 5120, 17408, 151936, 128, 8, 768, 40, 8, 128, (32768, 1, 700, 64))
# The rows and the keys still take several tiles, and no width fills its last one.
SMALL = Sizes(131, 40, 296, 4200, 5, 3, 24, 6, 2, 24, (139, 1, 20))
_EPS, _QUERIES_CHECKED = 1e-6, 256


class Finding(NamedTuple):
    """How many of `compared` numbers changed with the form of the call, and the relative error against fp64."""

    unequal: int
    compared: int
    error: float


class Case(NamedTuple):
    """Each row of a result depends only on the same row of the inputs."""

    kernel: Callable[..., Tensor]
    formula: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def random_maker(device: str, dtype: str) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, dtype))


def unaligned(tensor: Tensor) -> Tensor:
    """A copy with an odd address and other strides, for which Triton compiles another variant."""
    return tensor.new_zeros((*tensor.shape[:-1], tensor.shape[-1] + 1))[..., 1:].copy_(tensor)


def _finding(pairs: list[tuple[Tensor, Tensor]], found: Tensor, wanted: Tensor) -> Finding:
    assert all(one.shape == other.shape for one, other in [*pairs, (found, wanted)])
    unequal, compared = sum(int((one != other).sum()) for one, other in pairs), sum(one.numel() for one, _ in pairs)
    return Finding(unequal, compared, float((found.double() - wanted).norm() / wanted.norm()))


def row_cases(kernels: ExactKernels, sizes: Sizes, random: Callable[..., Tensor]) -> Iterator[tuple[str, Case]]:
    """A product gives fp32, since rounding to bf16 would hide most changes of its order."""
    tokens, hidden, wide = sizes.tokens, random(sizes.tokens, sizes.hidden), random(sizes.tokens, 2 * sizes.mlp)
    heads = random(tokens, sizes.heads, sizes.head_width)

    def product(rows: Tensor, outputs: int, split: Split | None) -> Case:
        weight, bias = random(outputs, rows.shape[1]), random(outputs)
        kernel = functools.partial(kernels.linear, weight=weight, bias=bias, split=split, dtype=torch.float32)
        return Case(kernel, lambda x: F.linear(x, weight.double(), bias.double()), (rows,))

    def norm(x: Tensor) -> Case:
        weight = random(x.shape[-1])
        return Case(
            lambda x: kernels.norm(x, weight, _EPS), lambda x: F.rms_norm(x, weight.shape, weight.double(), _EPS), (x,)
        )

    yield "linear", product(hidden, sizes.mlp, None)
    yield "split linear", product(wide[:, : sizes.mlp], sizes.hidden, Split())
    yield "norm", norm(hidden)
    yield "head norm", norm(heads)

    frequencies = 1e6 ** -torch.linspace(0, 1, sizes.head_width // 2, device=hidden.device)

    def rotated(x: Tensor, positions: Tensor) -> Tensor:
        angles = (positions.float() * frequencies).double()[:, None]
        turned = torch.complex(*x.chunk(2, -1)) * torch.complex(angles.cos(), angles.sin())
        return torch.cat([turned.real, turned.imag], -1)

    positions = torch.arange(tokens, device=hidden.device)[:, None] * 33
    yield (
        "rope",
        Case(lambda x, at: kernels.rotate(x, *kernels.rope_tables(at[:, 0], frequencies)), rotated, (heads, positions)),
    )
    yield "swiglu", Case(lambda x: kernels.swiglu(x, None), _swiglu, (4 * wide,))
    logits = 4 * random(min(tokens, sizes.vocabulary // 512), sizes.vocabulary).float()
    yield "log-softmax", Case(functools.partial(log_softmax, kernels), lambda x: x.log_softmax(1), (logits,))
    yield "experts", _experts(kernels, sizes, random, hidden)


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def _experts(kernels: ExactKernels, sizes: Sizes, random: Callable[..., Tensor], hidden: Tensor) -> Case:
    gate_up = random(sizes.experts, 2 * sizes.expert_width, sizes.hidden) * sizes.hidden**-0.5
    down, scores = random(sizes.experts, sizes.hidden, sizes.expert_width), random(len(hidden), sizes.experts).float()
    scores[:, 1] -= 20  # this expert gets no token
    scores[:, 2] += 4  # and this one more than a tile

    def kernel(x: Tensor, scores: Tensor) -> Tensor:
        chosen = choose_experts(scores, sizes.top_k)
        return run_experts(kernels, x, chosen, expert_factors(kernels, scores, chosen, True), gate_up, down, Split())

    def formula(x: Tensor, scores: Tensor) -> Tensor:
        chosen = choose_experts(scores, sizes.top_k)
        factors = torch.zeros_like(scores).scatter_(1, chosen, scores.gather(1, chosen).softmax(1))
        each = zip(factors.T, gate_up, down, strict=True)
        return sum(
            factor[:, None] * _swiglu(x @ first.double().T) @ second.double().T for factor, first, second in each
        )

    return Case(kernel, formula, (hidden, scores))


def check_rows(case: Case) -> Finding:
    """Compare the whole batch with its last row alone, and with its later rows at odd addresses."""
    whole, later = case.kernel(*case.inputs), slice(len(case.inputs[0]) // 3, None)
    alone = case.kernel(*(one[-1:] for one in case.inputs))
    moved = case.kernel(*(unaligned(one[later]) for one in case.inputs))
    wanted = case.formula(*(one.double() for one in case.inputs))
    return _finding([(alone, whole[-1:]), (moved, whole[later])], whole, wanted)


def sequences_of(queries: list[int], keys: list[Tensor]) -> Sequences:
    """`keys` has each sequence's rows."""
    lengths = [len(rows) for rows in keys]
    numbers = [0, *accumulate(queries)], [0, *accumulate(lengths[:-1])], lengths
    edges, starts, counts = (torch.tensor(one, device=keys[0].device) for one in numbers)
    return Sequences(edges, starts, counts, torch.cat(keys))


def check_attention(kernels: ExactKernels, sizes: Sizes, random: Callable[..., Tensor]) -> Finding:
    """Compare whole sequences with decoding, with chunks, and with one TP rank's heads, all from a shuffled pool."""
    total, scale = sum(sizes.lengths), sizes.head_width**-0.5
    query, key, value = (random(total, n, sizes.head_width) for n in (sizes.heads, sizes.kv_heads, sizes.kv_heads))
    rows = torch.arange(total, device=query.device).split(sizes.lengths)

    def attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences) -> Tensor:
        """The log-sum-exp joins the output, since in fp32 it shows more changes of order."""
        output, log_norms = kernels.attention(query, key, value, sequences, scale)
        return torch.cat([output.float(), log_norms[..., None]], -1)

    whole = attend(query, key, value, sequences_of(list(sizes.lengths), list(rows)))
    slots = random(2 * total).argsort()[:total]
    pool = [one.new_full((2 * total, *one.shape[1:]), torch.nan).index_copy_(0, slots, one) for one in (key, value)]

    def from_pool(pieces: list[tuple[Tensor, int, int]], heads: slice, kv_heads: slice) -> tuple[Tensor, Tensor]:
        asking = torch.cat([own[start:stop] for own, start, stop in pieces])
        sequences = sequences_of([b - a for _, a, b in pieces], [slots[own[:stop]].int() for own, _, stop in pieces])
        keys, values = (one[:, kv_heads] for one in pool)
        return attend(unaligned(query[asking, heads]), keys, values, sequences), whole[asking, heads]

    everything, (longest, *_) = slice(None), rows
    steps = [(own, at, at + 1) for own in rows for at in (0, 63, 64, len(own) - 1) if at < len(own)]
    chunks = [(longest, *edges) for edges in pairwise([5, 37, 37, len(longest) // 2 + 1, len(longest) - 50])]
    pairs = [from_pool(steps, everything, everything), from_pool(chunks, slice(-2, None), slice(-1, None))]

    checked = longest[-_QUERIES_CHECKED:]
    keys, values = (one[longest].double().repeat_interleave(sizes.heads // sizes.kv_heads, 1) for one in (key, value))
    scores = torch.einsum("qhd,khd->qhk", query[checked].double(), keys) * scale
    scores.masked_fill_((longest > checked[:, None])[:, None], -torch.inf)
    output = _finding(pairs, whole[checked, :, :-1], torch.einsum("qhk,khd->qhd", scores.softmax(2), values))
    return output._replace(error=max(output.error, _finding([], whole[checked, :, -1], scores.logsumexp(2)).error))


def check_vocabulary(kernels: ExactKernels, sizes: Sizes, random: Callable[..., Tensor]) -> Finding:
    """TP may cut the head's weight anywhere, and the sum over the logits must not depend on their order."""
    hidden, weight = random(8, sizes.hidden), random(sizes.vocabulary, sizes.hidden) * (2 * sizes.hidden**-0.5)
    logits, own = kernels.linear(hidden, weight, dtype=torch.float32), slice(-sizes.vocabulary // 8 - 3, None)
    top, log_mass = kernels.log_norm(logits, None)
    shuffled = kernels.log_norm(logits[:, random(sizes.vocabulary).argsort()], None)[1]
    pairs = [(kernels.linear(hidden, weight[own], dtype=torch.float32), logits[:, own]), (shuffled, log_mass)]
    return _finding(pairs, top + log_mass, (hidden.double() @ weight.double().T).logsumexp(1))


def branches(rows: Tensor, weight: Tensor, ranks: int) -> Tensor:
    """Return the sums that TP's ranks would exchange on CUDA, computed one after another."""
    from megatron_rl.kernels.exact.ordered.products import multiply

    sums = rows.new_empty((ranks, len(rows), len(weight)), dtype=torch.float32)
    for output, left, right in zip(sums, rows.chunk(ranks, 1), weight.chunk(ranks, 1), strict=True):
        multiply(output, left.contiguous(), right.contiguous()[None], None, None, ranks)
    return sums


def check_tp(kernels: ExactKernels, sizes: Sizes, random: Callable[..., Tensor]) -> Finding:
    from megatron_rl.kernels.exact.ordered.products import add_branches

    rows, weight = random(sizes.tokens // 2, sizes.mlp), random(sizes.hidden, sizes.mlp)
    whole = kernels.linear(rows, weight, split=Split(), dtype=torch.float32)
    pairs = [(add_branches(branches(rows, weight, ranks)), whole) for ranks in RANK_COUNTS[1:]]
    return _finding(pairs, whole, rows.double() @ weight.double().T)


def findings(kernels: ExactKernels, sizes: Sizes, random: Callable[..., Tensor], *, tp: bool) -> dict[str, Finding]:
    """`tp` adds the check of CUDA's tree of sums."""
    others = {"attention": check_attention, "vocabulary": check_vocabulary} | ({"tp": check_tp} if tp else {})
    found = {name: check_rows(case) for name, case in row_cases(kernels, sizes, random)}
    return found | {name: check(kernels, sizes, random) for name, check in others.items()}


def check_device(device: str, dtype: str, tiny: bool) -> dict[str, Finding]:
    kernels = choose_exact_kernels(torch.device(device))
    return findings(kernels, SMALL if tiny else REAL, random_maker(device, dtype), tp=device == "cuda")
