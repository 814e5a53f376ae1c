"""The small kernels beside their formulas in fp64, on inputs that lie in memory as a model's do."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from megatron_rl.kernels import copies, norm, rope, swiglu


def _norm(random, tokens, heads, width):
    def run(kernel, hidden, weight):
        return kernel(hidden[..., width:], weight, 0.01)

    def formula(hidden, weight, eps):
        return hidden / (hidden.square().mean(-1, keepdim=True) + eps).sqrt() * weight

    inputs = 3 * random(tokens, 1, heads, 2 * width) + 1, random(width)
    return inputs, partial(run, norm.rms_norm), partial(run, formula)


def _rope(random, tokens, heads, width, pairs):
    angles = 3 * random(tokens, 1, pairs)
    cos, sin = angles.cos(), angles.sin()

    def formula(tensor):
        first, second, rest = tensor[..., width:].split([pairs, pairs, width - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    return (random(tokens, heads, 2 * width),), lambda tensor: rope.rotate(tensor[..., width:], cos, sin), formula


def _swiglu(random, tokens, width):
    def formula(both):
        return F.silu(both[..., :width]) * both[..., width:]

    return (4 * random(tokens, 1, 2 * width),), lambda both: swiglu.swiglu(both.clone()), formula


def _copies(random, tokens, width):
    """The last token has no copy."""
    hidden = random(tokens + 1, width)
    sources = (random(5 * tokens).float().argsort() // 5).to(hidden.device)

    def kernels(hidden, factors):
        return copies.add_copies(copies.make_copies(hidden, sources) * factors, sources, tokens + 1)

    def formula(hidden, factors):
        return torch.zeros_like(hidden).index_add(0, sources, hidden[sources] * factors)

    return (hidden, random(5 * tokens, width)), kernels, formula


ELEMENTWISE = {
    "norm": partial(_norm, heads=1, width=2048),
    "norm-of-heads": partial(_norm, heads=9, width=128),
    "norm-odd": partial(_norm, heads=3, width=37),
    "norm-wide": partial(_norm, heads=1, width=7168),
    "rope": partial(_rope, heads=20, width=128, pairs=64),
    "rope-partial": partial(_rope, heads=3, width=192, pairs=32),
    "rope-odd": partial(_rope, heads=1, width=11, pairs=3),
    "swiglu": partial(_swiglu, width=1100),
    "copies": partial(_copies, width=1100),
}


def beside_its_formula(case, dtype, device="cpu", tokens=37):
    """Return the largest relative error of the output and of each gradient."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    inputs, kernel, formula = ELEMENTWISE[case](random, tokens)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = kernel(*inputs), formula(*(tensor.double() for tensor in inputs))
    slope = random(*outputs[1].shape)
    found, wanted = ([one, *torch.autograd.grad(one, inputs, slope.to(one.dtype))] for one in outputs)
    assert [(one.shape, one.dtype) for one in found] == [(one.shape, one.dtype) for one in (slope, *inputs)]
    with torch.no_grad():
        errors = [(x.double() - y).norm() / y.norm().clamp(min=1e-30) for x, y in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).max().nan_to_num(math.inf))
