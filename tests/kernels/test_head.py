import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.kernels import passes
from megatron_rl.kernels.divergence import bucket_logprobs, exact_divergence
from megatron_rl.kernels.head import Head
from tests.support.ranks import on_ranks


class WidestRows(TorchDispatchMode):
    """Records how many rows the largest `[rows, vocabulary]` tensor has."""

    def __init__(self, vocab_size):
        super().__init__()
        self.vocab_size, self.rows = vocab_size, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and not operator.is_view
        if is_new and result.shape[-1:] == (self.vocab_size,):
            self.rows = max(self.rows, result.numel() // self.vocab_size)
        return result


def test_chunks_bound_the_logits_and_change_nothing():
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 16, generator=generator).requires_grad_() for rows in (10, 1000))
    ids, mix = torch.randint(1000, (10, 3), generator=generator), torch.randn(10, 4, generator=generator)
    ids[0] = 7  # repeated ids add up

    def with_gradients(logprobs, entropy):
        total = (torch.cat([logprobs, entropy[:, None]], 1) * mix).sum()
        return logprobs.float(), entropy.float(), *torch.autograd.grad(total, (hidden, weight))

    with WidestRows(1000) as watch:
        actual = with_gradients(
            *Head(weight=weight, vocab_size=1000, temperature=0.7, chunk_tokens=4).scores(hidden, ids)
        )
    dense = (hidden.double() @ weight.double().T / 0.7).log_softmax(-1)
    torch.testing.assert_close(
        actual, with_gradients(dense.gather(1, ids), -(dense.exp() * dense).sum(-1)), atol=3e-5, rtol=1e-5
    )
    assert watch.rows == 4


@pytest.mark.parametrize("output", ["scores", "buckets", "divergence"])
def test_a_bias_and_a_cap_reach_every_output_and_its_gradient(output):
    head, hidden, ids = small_head(4)
    bias = torch.linspace(-1, 1, 32).requires_grad_()
    head = replace(head, bias=bias, cap=2.0, temperature=0.7)
    plain = (hidden.double() @ head.weight.double().T + bias)[:, :30]
    dense = (2 * (plain / 2).tanh() / 0.7).log_softmax(1)
    if output == "scores":
        logprobs, entropy = head.scores(hidden, ids)
        actual, wanted = logprobs + entropy[:, None], dense.gather(1, ids) - (dense.exp() * dense).sum(1, keepdim=True)
    elif output == "buckets":
        rest = dense.scatter(1, ids, -math.inf).logsumexp(1, keepdim=True)
        actual, wanted = bucket_logprobs(head, hidden, ids), torch.cat([dense.gather(1, ids), rest], 1)
    else:
        theirs = (plain.detach() / 0.7).log_softmax(1)
        actual = exact_divergence(head, hidden, replace(head, cap=0.0), hidden.detach(), 1.0)
        wanted = (dense.exp() * (dense - theirs)).sum(1)
    ours, theirs = (
        [one.float(), *torch.autograd.grad(one.sum(), (hidden, head.weight, bias))] for one in (actual, wanted)
    )
    torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=1e-5)


def test_temperature_applies_to_logprob_and_entropy():
    weight = torch.tensor([[0.0], [math.log(2)]])
    head = Head(weight=weight.clone(), vocab_size=2, temperature=0.5, chunk_tokens=4)
    logprobs, entropy = head.scores(torch.ones(1, 1), torch.tensor([[1]]))
    assert (logprobs.item(), entropy.item()) == pytest.approx((-0.2231, 0.5004), abs=1e-4)
    assert torch.equal(head.weight, weight)


@pytest.mark.parametrize("vocab_size", [5, 3])
def test_padding_rows_take_no_probability_and_get_no_gradient(vocab_size):
    def run():
        weight = torch.zeros(4, 2, requires_grad=True)
        head = Head(weight=weight, vocab_size=vocab_size, temperature=1, chunk_tokens=4, group=dist.group.WORLD)
        logprobs, entropy = head.scores(torch.ones(1, 2), torch.tensor([[2]]))
        (logprobs + entropy).sum().backward()
        return logprobs.item(), entropy.item(), weight.grad[:, 0]

    results = on_ranks(2, run)
    for logprob, entropy, _ in results:
        assert (logprob, entropy) == pytest.approx((-math.log(vocab_size), math.log(vocab_size)))
    wanted = [(row == 2) - 1 / vocab_size if row < vocab_size else 0 for row in range(8)]
    assert torch.cat([grad for _, _, grad in results]).tolist() == pytest.approx(wanted, abs=1e-6)


class Products(TorchDispatchMode):
    """Counts the multiplications in matrix products."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.count += args[-2].numel() * args[-1].shape[1]
        return operator(*args, **(kwargs or {}))


def small_head(chunk_tokens):
    """Return a head with two rows of padding, and ten tokens' hidden states and pairs of distinct ids."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 8, generator=generator).requires_grad_() for rows in (10, 32))
    ids = torch.rand(10, 30, generator=generator).topk(2).indices
    return Head(weight=weight, vocab_size=30, temperature=0.7, chunk_tokens=chunk_tokens), hidden, ids


def dense_logprobs(head, hidden):
    return (hidden.double() @ head.weight[:30].double().T / head.temperature).log_softmax(1)


@pytest.mark.parametrize(("chunk_tokens", "recomputed"), [(16, 0), (10, 0), (8, 2), (4, 6)])
def test_the_backward_pass_reuses_a_whole_chunk(chunk_tokens, recomputed):
    head, hidden, ids = small_head(chunk_tokens)
    with Products() as products:
        head.logprobs(hidden, ids).sum().backward()
    assert products.count == (3 * 10 + recomputed) * 30 * 8


def test_only_the_latest_call_holds_logits_and_only_until_its_backward_pass():
    head, hidden, ids = small_head(16)
    outputs = [head.logprobs(hidden, ids), replace(head, temperature=2).logprobs(hidden, ids)]
    assert [output.grad_fn.logits._last is not None for output in outputs] == [False, True]
    outputs[1].sum().backward()
    assert outputs[1].grad_fn.logits._last is None
    with torch.no_grad():
        head.logprobs(hidden, ids)
    assert len(head.uses) == 2


@pytest.mark.parametrize("chunk_tokens", [4, 16])
@pytest.mark.parametrize("same_head", [True, False])
def test_calls_in_flight_and_repeated_backward_passes_each_get_their_own_gradient(chunk_tokens, same_head, monkeypatch):
    monkeypatch.setattr(passes, "_BLOCK_LOGITS", 90)
    head, hidden, ids = small_head(chunk_tokens)
    heads = [head if same_head else replace(head, uses=type(head.uses)()) for _ in range(4)]
    teacher = replace(small_head(chunk_tokens)[0], weight=head.weight.detach().flip(0))
    outputs = [
        heads[0].logprobs(hidden, ids),
        heads[1].scores(2 * hidden, ids)[1],
        bucket_logprobs(heads[2], -hidden, ids)[:, -1],
        exact_divergence(heads[3], hidden / 2, teacher, hidden.detach(), 1),
    ]
    sharp, flat = dense_logprobs(head, 2 * hidden), dense_logprobs(head, hidden / 2)
    wanted = [
        dense_logprobs(head, hidden).gather(1, ids),
        -(sharp.exp() * sharp).sum(1),
        dense_logprobs(head, -hidden).scatter(1, ids, -math.inf).logsumexp(1),
        (flat.exp() * (flat - dense_logprobs(teacher, hidden.detach()))).sum(1),
    ]
    for at in (0, 3, 2, 1, 3, 0, 1, 2):
        pair = (outputs[at], wanted[at].float())
        results = [(x, *torch.autograd.grad(x.sum(), (hidden, head.weight), retain_graph=True)) for x in pair]
        torch.testing.assert_close(*results, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_gradient_goes_straight_to_its_buffer_and_leaves_autograd_a_tied_embeddings(frozen):
    head, hidden, ids = small_head(4)
    [wanted] = torch.autograd.grad(dense_logprobs(head, hidden).gather(1, ids).sum(), head.weight)
    head.gradient_buffers[head.weight.requires_grad_(not frozen)] = total = torch.ones(32, 8)
    (head.logprobs(hidden, ids).sum() + 3 * head.weight.sum()).backward()
    torch.testing.assert_close(total, 1 + wanted * (not frozen), atol=3e-5, rtol=1e-5)
    assert head.weight.grad is None if frozen else torch.equal(head.weight.grad, torch.full((32, 8), 3.0))


def test_a_gradient_that_a_loss_only_asks_for_is_not_added_to_the_step():
    head, hidden, ids = small_head(4)
    head.gradient_buffers[head.weight] = torch.zeros(32, 8)
    totals = head.logprobs(hidden, ids).sum(), dense_logprobs(head, hidden).gather(1, ids).sum()
    found, wanted = (torch.autograd.grad(total, (hidden, head.weight)) for total in totals)
    torch.testing.assert_close(found, wanted, atol=3e-5, rtol=1e-5)
    assert not head.gradient_buffers[head.weight].any()
