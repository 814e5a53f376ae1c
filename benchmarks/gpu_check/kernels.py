"""The device's kernels against their formulas in fp64. Each function returns the largest relative error."""

from dataclasses import replace
from unittest import mock

import torch
from torch import Tensor

from benchmarks.agreement import largest_error
from megatron_rl.device import select_device
from megatron_rl.kernels import varlen_attention
from megatron_rl.kernels.divergence import bucket_logprobs, exact_divergence
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.sets import choose_kernels
from tests.support.attention import LAYOUTS, beside_a_dense_mask, tree
from tests.support.elementwise import ELEMENTWISE, beside_its_formula


def _error(found: tuple[Tensor, ...], wanted: tuple[Tensor, ...]) -> float:
    found_, wanted_ = ({str(at): one.detach() for at, one in enumerate(side)} for side in (found, wanted))
    return largest_error(found_, wanted_)[0]


def attention(device: str, dtype: str) -> float:
    """With shared prefixes, under CP, at MLA's head sizes, and with more keys than one call gathers."""
    kernel, errors = choose_kernels(select_device(device).place).attention, []
    layouts = [layout() for layout in LAYOUTS.values()] + [tree(scale=17)]
    for widths in ((12, 6), (128, 128), (192, 128)):
        for most_keys in (varlen_attention.MOST_KEYS, 300):
            with mock.patch.object(varlen_attention, "MOST_KEYS", most_keys):
                for spans, keys in layouts:
                    sides = beside_a_dense_mask(kernel, spans, keys, getattr(torch, dtype), widths, device)
                    # With one key, the query's and the key's gradients are zero, and have no relative error.
                    errors.append(_error(*(side if keys > 1 else side[::3] for side in sides)))
    return max(errors)


def windows_and_sinks(device: str, dtype: str) -> float:
    """At the head sizes of gpt-oss, Gemma 3 and Gemma 4, with windows from one key to more than a sequence has."""
    kernel, errors = choose_kernels(select_device(device).place).attention, []
    ours, usual, small = getattr(torch, dtype), varlen_attention.MOST_KEYS, LAYOUTS["cp-last"]()
    for (spans, keys), width, window, sinks, most_keys in (
        (tree(scale=53), 64, 128, ours, 600),
        (tree(scale=17), 256, 40, None, usual),
        (tree(scale=17), 512, None, None, usual),
        (small, 64, None, torch.float32, usual),
        (small, 64, 1, ours, usual),
        (small, 256, 3, None, usual),
        (small, 256, 1024, None, usual),
        (small, 512, 3, ours, usual),
    ):
        with mock.patch.object(varlen_attention, "MOST_KEYS", most_keys):
            errors.append(
                _error(*beside_a_dense_mask(kernel, spans, keys, ours, (width, width), device, window, sinks))
            )
    return max(errors)


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p * (p / q).log()).sum(1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = beta * teacher + (1 - beta) * student
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def head(device: str, dtype: str) -> float:
    """Log-probs, entropy and divergences, over several chunks and a padded vocabulary."""
    torch.manual_seed(0)
    chosen, vocabulary, tokens, width = choose_kernels(select_device(device).place), 9001, 37, 64

    def random(rows: int, scale: float) -> Tensor:
        return (scale * torch.randn(rows, width)).to(device, getattr(torch, dtype))

    weight, hidden = random(vocabulary + 7, 0.2).requires_grad_(), random(tokens, 1).requires_grad_()
    teacher_weight, teacher_hidden = random(vocabulary + 7, 0.2), random(tokens, 1)
    ids = torch.rand(tokens, vocabulary, device=device).topk(3).indices
    options = {"temperature": 0.8, "chunk_tokens": 16, "kernels": chosen}
    ours = Head(weight=weight, vocab_size=vocabulary, **options)
    student, teacher = (
        (states.double() @ rows[:vocabulary].double().T / ours.temperature).softmax(1)
        for states, rows in ((hidden, weight), (teacher_hidden, teacher_weight))
    )
    picked = student.gather(1, ids)
    pairs = [
        (ours.logprobs(hidden, ids), picked.log()),
        (ours.scores(hidden, ids)[1], -(student * student.log()).sum(1)),
        (bucket_logprobs(ours, hidden, ids), torch.cat([picked, 1 - picked.sum(1, keepdim=True)], 1).log()),
    ]
    for beta in (0, 0.3, 1):
        found = exact_divergence(ours, hidden, replace(ours, weight=teacher_weight), teacher_hidden, beta)
        pairs.append((found, _divergence(student, teacher, beta)))
    return max(_with_gradients(*pair, (hidden, weight)) for pair in pairs)


def experts(device: str, dtype: str) -> float:
    """With idle experts, and with the narrow factors of a LoRA adapter."""
    torch.manual_seed(0)
    grouped_linear = choose_kernels(select_device(device).place).grouped_linear
    counts, errors = [0, 5, 0, 131, 1, 0], []
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    for outputs, inputs in ((96, 64), (3, 64), (96, 3)):
        shapes = (sum(counts), inputs), (len(counts), outputs, inputs)
        tokens, weights = (torch.randn(shape).to(device, getattr(torch, dtype)).requires_grad_() for shape in shapes)
        wanted = torch.cat([x.double() @ w.double().T for x, w in zip(tokens.split(counts), weights, strict=True)])
        errors.append(_with_gradients(grouped_linear(tokens, weights, ends), wanted, (tokens, weights)))
    return max(errors)


def elementwise(device: str, dtype: str) -> float:
    """The norm, RoPE, SwiGLU, the copies of tokens for their experts, and the experts' weight gradients."""
    passes = choose_kernels(select_device(device).place).layers
    return max(beside_its_formula(case, passes, getattr(torch, dtype), device) for case in ELEMENTWISE)


def _with_gradients(found: Tensor, wanted: Tensor, inputs: tuple[Tensor, ...]) -> float:
    grad = torch.randn_like(found)
    sides = [(one, *torch.autograd.grad(one, inputs, grad.to(one.dtype), retain_graph=True)) for one in (found, wanted)]
    return _error(*sides)
