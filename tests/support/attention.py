"""Layouts of a pack, and attention over them by a dense mask."""

import math
from itertools import pairwise

import torch

from megatron_rl.packing.pack import Span, build_pack
from tests.support.models import make_samples


def packed(share=True, cp=1, cp_rank=0):
    pack = build_pack([s for s in make_samples() if s.trained.any()], share=share, cp=cp, cp_rank=cp_rank)
    return pack.spans, len(pack.tokens) * cp


def tree(scale=1):
    """A root with two branches, of which the first has two leaves."""
    root, branch, leaf, short, other = (slice(a * scale, b * scale) for a, b in pairwise((0, 5, 9, 15, 16, 23)))
    paths = [(root,), (root, branch), (root, branch, leaf), (root, branch, short), (root, other)]
    return [Span(own, own, tuple(prefixes)) for *prefixes, own in paths], other.stop


LAYOUTS = {
    "shared": packed,
    "unshared": lambda: packed(share=False),
    "cp-first": lambda: packed(cp=3),
    "cp-last": lambda: packed(cp=3, cp_rank=2),
    "unshared-cp": lambda: packed(share=False, cp=2),
    "tree": tree,
    "one-token": lambda: ([Span(slice(0, 1), slice(0, 1), ())], 1),
}


def fan(prompt, responses, length):
    """A prompt that all the responses share."""
    root, ends = slice(0, prompt), range(prompt, prompt + responses * length + 1, length)
    return [Span(root, root, ()), *(Span(slice(*own), slice(*own), (root,)) for own in pairwise(ends))], ends[-1]


def operands(spans, keys, dtype, widths=(8, 8), device="cpu"):
    """Return the query, the key, the value and a gradient of the output."""
    generator, own = torch.Generator().manual_seed(0), spans[-1].queries.stop
    shapes = [(own, 6, widths[0]), (keys, 2, widths[0]), (keys, 2, widths[1]), (own, 6, widths[1])]
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def masked_scores(query, key, visible, scale):
    key = key.double().repeat_interleave(query.shape[1] // key.shape[1], 1)
    return (torch.einsum("qhd,khd->hqk", query.double(), key) * scale).masked_fill(~visible, -math.inf)


def mix(weights, value):
    return torch.einsum("hqk,khd->qhd", weights, value.double().repeat_interleave(len(weights) // value.shape[1], 1))


def beside_a_dense_mask(kernel, spans, keys, dtype, widths=(8, 8), device="cpu", window=None, sinks=None):
    """Return the output and the gradients: the kernel's, and those of the formula in fp64. `sinks` is their dtype."""
    *inputs, grad = operands(spans, keys, dtype, widths, device)
    visible = torch.zeros(len(grad), keys, dtype=torch.bool)
    for queries, own, prefixes in spans:
        for row in range(queries.start, queries.stop):
            visible[row, own.start : own.stop - (queries.stop - 1 - row)] = True
            for prefix in prefixes:
                visible[row, prefix] = True
    options, scale = {}, 0.3 * (8 / widths[0]) ** 0.5
    if window is not None:  # a sequence's keys are in the pack in order, so these are its last ones
        options["window"] = window
        visible &= visible.flip(1).cumsum(1).flip(1) <= window
    scores = masked_scores(*inputs[:2], visible.to(device), scale)
    if sinks is not None:
        options["sinks"] = torch.tensor([0.5, -2.0, 3.0, 0.0, 1.5, -0.75]).to(device, sinks).requires_grad_()
        inputs.append(options["sinks"])
        scores = torch.cat([scores, inputs[3].double()[:, None, None].expand(-1, len(grad), 1)], 2)
    wanted = mix(scores.softmax(-1)[..., :keys], inputs[2]).to(dtype)

    output = kernel(*inputs[:3], spans, scale, **options)
    return [(tensor, *torch.autograd.grad(tensor, inputs, grad)) for tensor in (output, wanted)]
