"""The small kernels beside their formulas in fp64, on inputs that lie in memory as a model's do."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from megatron_rl.kernels import copies, expert_bias, grouped, norm_rope, swiglu
from megatron_rl.kernels.layer_passes import Activation, Norm, Rope
from megatron_rl.kernels.products import add_product, add_upcast_product

_EPS = 0.01


def _normalized(hidden, weight):
    return hidden / (hidden.square().mean(-1, keepdim=True) + _EPS).sqrt() * weight


def _rotated(heads, rope):
    cos, sin = (table[:, None] for table in rope)
    first, second, rest = heads.split([cos.shape[2], cos.shape[2], heads.shape[2] - 2 * cos.shape[2]], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _tables(angles):
    return Rope((3 * angles).cos(), (3 * angles).sin())


def _norm(passes, random, tokens, heads, width):
    def kernel(hidden, weight):
        return norm_rope.rms_norm(hidden[..., width:], Norm(weight, _EPS), passes)

    inputs = 3 * random(tokens, 1, heads, 2 * width) + 1, random(width)
    return inputs, kernel, lambda hidden, weight: _normalized(hidden[..., width:], weight)


def _rope(passes, random, tokens, heads, width, pairs):
    rope = _tables(random(tokens, pairs))
    return (
        (random(tokens, heads, 2 * width),),
        lambda tensor: norm_rope.rotate(tensor[..., width:], rope, passes),
        lambda tensor: _rotated(tensor[..., width:], rope),
    )


def _heads(passes, random, tokens, groups, queries, width, pairs, norms):
    rope = _tables(random(tokens, pairs))

    def kernel(mixed, *weights):
        return torch.cat(norm_rope.split_heads(mixed, [Norm(one, _EPS) for one in weights] or None, rope, passes), 1)

    def formula(mixed, *weights):
        query, key, value = (part.flatten(1, 2) for part in mixed.split([queries, 1, 1], 2))
        query, key = map(_normalized, (query, key), weights) if weights else (query, key)
        return torch.cat([_rotated(query, rope), _rotated(key, rope), value], 1)

    return (3 * random(tokens, groups, queries + 2, width) + 1, *(random(width) for _ in range(norms))), kernel, formula


def _swiglu(passes, random, tokens, width, weighted):
    def formula(both, weights=None):
        return F.silu(both[..., :width]) * both[..., width:] * (weights[:, None, None] if weighted else 1)

    inputs = 4 * random(tokens, 1, 2 * width), *([random(tokens).float()] if weighted else [])
    return inputs, lambda both, weights=None: swiglu.swiglu(both.clone(), passes, weights), formula


def _activation(passes, random, tokens, width, weighted, activation):
    def formula(source, weights=None):
        gate, up = source.chunk(2, -1)
        if activation.kind == "relu2":
            hidden = source.relu() ** 2
        elif activation.kind == "gelu_tanh":
            hidden = gate / 2 * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) * up
        else:
            limit = activation.limit
            gate, up = source[..., ::2].clamp(max=limit), source[..., 1::2].clamp(-limit, limit)
            hidden = gate * (activation.alpha * gate).sigmoid() * (up + 1)
        return hidden * (weights[:, None, None] if weighted else 1)

    inputs = 4 * random(tokens, 1, 2 * width), *([random(tokens).float()] if weighted else [])
    return inputs, lambda source, weights=None: swiglu.activate(source.clone(), activation, passes, weights), formula


def _copies(passes, random, tokens, width):
    """The last token has no copy, and the others have different numbers of them."""
    hidden = random(tokens + 1, width)
    sources = random(5 * tokens).float().argsort() ** 2 % max(tokens, 1)
    index, order = copies.index_copies(sources, tokens + 1), random(5 * tokens).float().argsort()

    def kernels(hidden, factors):
        made = copies.make_copies(hidden, index, passes)
        return copies.add_copies(copies.reorder(made * factors, order), index, passes)

    def formula(hidden, factors):
        return torch.zeros_like(hidden).index_add(0, sources, (hidden[sources] * factors)[order])

    return (hidden, random(5 * tokens, width)), kernels, formula


class _FromTotal(torch.autograd.Function):
    """Give autograd, as the gradient of `weights`, what the layer's backward pass has added to `total`."""

    @staticmethod
    def forward(ctx, tokens, weights, total):
        ctx.total, ctx.before = total, total.clone()
        return tokens.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, ctx.total - ctx.before, None


def _experts(passes, random, tokens, outputs, inputs):
    """Some experts are idle, and the total does not start at zero."""
    counts, total = [0, tokens, 0, 4 * tokens, min(tokens, 1), 0], random(6, outputs, inputs).float()
    ends = torch.tensor(counts, device=total.device).cumsum(0, dtype=torch.int32)

    def kernel(rows, weights):
        rows = _FromTotal.apply(rows, weights, total)
        return grouped.accumulating_grouped_linear(rows, weights, ends, total, grouped.grouped_linear, passes)

    def formula(rows, weights):
        return torch.cat([part @ weight.T for part, weight in zip(rows.split(counts), weights, strict=True)])

    return (random(sum(counts), inputs), random(6, outputs, inputs)), kernel, formula


def _expert_bias(passes, random, tokens, width, accumulates):
    """The bias covers the middle third of the columns, as under expert TP."""
    counts, total = [0, tokens, 0, 9 * tokens, min(tokens, 1), 0], random(6, width).float()
    ends = torch.tensor(counts, device=total.device).cumsum(0, dtype=torch.int32)
    product = add_product if total.is_cuda else add_upcast_product

    def kernel(rows, weights, bias):
        rows = _FromTotal.apply(rows, bias, total) if accumulates else rows.clone()
        shares = expert_bias.expert_membership(rows, ends) * weights[:, None]
        return expert_bias.add_expert_bias(rows, shares, bias, width, total if accumulates else None, product)

    def formula(rows, weights, bias):
        added = torch.cat([part[:, None] * one for part, one in zip(weights.split(counts), bias, strict=True)])
        return rows + F.pad(added, (width, width))

    return (random(sum(counts), 3 * width), random(sum(counts)), random(6, width)), kernel, formula


ELEMENTWISE = {
    "norm": partial(_norm, heads=1, width=2048),
    "norm-of-heads": partial(_norm, heads=9, width=128),
    "norm-odd": partial(_norm, heads=3, width=37),
    "norm-wide": partial(_norm, heads=1, width=7168),
    "rope": partial(_rope, heads=20, width=128, pairs=64),
    "rope-partial": partial(_rope, heads=3, width=192, pairs=32),
    "rope-odd": partial(_rope, heads=1, width=11, pairs=3),
    "heads": partial(_heads, groups=2, queries=8, width=128, pairs=64, norms=2),
    "heads-partial": partial(_heads, groups=1, queries=3, width=24, pairs=6, norms=2),
    "heads-without-norms": partial(_heads, groups=3, queries=1, width=64, pairs=32, norms=0),
    "swiglu": partial(_swiglu, width=1100, weighted=False),
    "swiglu-weighted": partial(_swiglu, width=776, weighted=True),
    "gelu": partial(_activation, width=300, weighted=False, activation=Activation("gelu_tanh")),
    "relu2-weighted": partial(_activation, width=150, weighted=True, activation=Activation("relu2")),
    "clamped": partial(_activation, width=720, weighted=False, activation=Activation("clamped", 7.0, 1.702)),
    "clamped-weighted": partial(_activation, width=300, weighted=True, activation=Activation("clamped", 3, 1.702)),
    "copies": partial(_copies, width=1100),
    "copies-narrow": partial(_copies, width=24),
    "experts": partial(_experts, outputs=136, inputs=264),
    "expert-bias": partial(_expert_bias, width=24, accumulates=True),
    "expert-bias-unbuffered": partial(_expert_bias, width=5, accumulates=False),
    "experts-unaligned": partial(_experts, outputs=3, inputs=10),
}


def results(case, passes, dtype, device="cpu", tokens=37):
    """Return the output and each gradient: those of the passes, and those of the formula."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    inputs, kernel, formula = ELEMENTWISE[case](passes, random, tokens)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = kernel(*inputs), formula(*(tensor.double() for tensor in inputs))
    slope = random(*outputs[1].shape)
    found, wanted = ([one.detach(), *torch.autograd.grad(one, inputs, slope.to(one.dtype))] for one in outputs)
    assert [(one.shape, one.dtype) for one in found] == [(one.shape, one.dtype) for one in (slope, *inputs)]
    return found, wanted


def largest_distance(found, wanted):
    errors = [(x.double() - y).norm() / y.double().norm().clamp(min=1e-30) for x, y in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).max().nan_to_num(math.inf))


def beside_its_formula(*args, **kwargs):
    """Return the largest relative error of the output and of each gradient."""
    return largest_distance(*results(*args, **kwargs))
