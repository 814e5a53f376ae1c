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


def beside_a_dense_mask(kernel, spans, keys, dtype, widths=(8, 8), device="cpu"):
    """Return the output and the three gradients: the kernel's, and those of the formula in fp64."""
    *inputs, grad = operands(spans, keys, dtype, widths, device)
    visible = torch.zeros(len(grad), keys, dtype=torch.bool)
    for queries, own, prefixes in spans:
        for row in range(queries.start, queries.stop):
            visible[row, own.start : own.stop - (queries.stop - 1 - row)] = True
            for prefix in prefixes:
                visible[row, prefix] = True
    scale = 0.3 * (8 / widths[0]) ** 0.5
    wanted = mix(masked_scores(*inputs[:2], visible.to(device), scale).softmax(-1), inputs[2]).to(dtype)

    output = kernel(*inputs, spans, scale)
    return [(tensor, *torch.autograd.grad(tensor, inputs, grad)) for tensor in (output, wanted)]
