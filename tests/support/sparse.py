"""The kernels of sparse attention against plain formulas."""

from unittest import mock

import torch

from megatron_rl.kernels import sparse_attention
from megatron_rl.kernels.sparse_attention import attend_to_chosen, choose_keys
from megatron_rl.packing.pack import build_pack
from tests.support.recent import tree_samples

SAMPLES = [sample for sample in tree_samples()[4:] if sample.trained.any()]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def wrong_choices(kernels, dtype=torch.float32, cp=2, tp=2, count=9, scores=1000, device="cpu"):
    """Small whole numbers give exact scores and many ties. Return the queries that differ from a stable sort's."""
    whole = build_pack(SAMPLES, share=True, multiple=cp * tp)
    size = len(whole.tokens)
    query, weights, key = (random(size, *shape, seed=sum(shape)).round() for shape in ((3, 6), (3,), (6,)))
    wanted, ties = {}, 0
    for history in whole.uncut(torch.arange(size)):
        table = torch.einsum("qh,qhk->qk", weights[history], (query[history] @ key[history].T).relu())
        for position, place in enumerate(history.tolist()):
            values, order = table[position, : position + 1].sort(descending=True, stable=True)
            wanted[place] = (sorted(history[order[:count]].tolist()) + [-1] * count)[:count]
            ties += position >= count and bool(values[count - 1] == values[count])
    assert ties > 20 or count > size

    found = {}
    for rank in range(cp):
        pack = build_pack(SAMPLES, share=True, cp=cp, cp_rank=rank, multiple=tp)
        for part, places in enumerate(pack.places.chunk(tp)):
            own = query[places].to(device, dtype), weights[places].to(device), key.to(device, dtype)
            with mock.patch.object(sparse_attention, "_SCORES", scores):
                chosen = choose_keys(*own, pack.spans, part * len(places), count, kernels)
            found |= zip(places.tolist(), chosen.tolist(), strict=True)
    return [place for place in wanted if found[place] != wanted[place]]


def attention_error(kernels, dtype=torch.float32, heads=3, queries=7, count=40, widths=(24, 4), device="cpu"):
    """Return the worst error of the output and the three gradients. Queries have from one key to `count`."""
    (latent, rotated), tokens, scale = widths, count + 10, 1.5 / sum(widths) ** 0.5
    shapes = (heads, queries, latent), (heads, queries, rotated), (tokens, latent + rotated), (heads, queries, latent)
    *inputs, grad = (random(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes))
    chosen, is_seen = (
        torch.full((queries, count), -1, dtype=torch.int32),
        torch.zeros(queries, tokens, dtype=torch.bool),
    )
    for row, many in enumerate(torch.linspace(1, count, queries).long()):
        chosen[row, :many] = places = random(tokens, seed=row).argsort()[:many].sort().values
        is_seen[row, places] = True

    def formula(query, query_rotated, key):
        logits = torch.cat([query, query_rotated], -1) @ key.T * scale
        return logits.masked_fill(~is_seen, -torch.inf).softmax(-1) @ key[:, :latent]

    def with_gradients(function, *form):
        leaves = [one.to(*form, copy=True).requires_grad_() for one in inputs]
        output = function(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, grad.to(*form))

    with mock.patch.object(sparse_attention, "_GATHERED", 3 * count * (latent + rotated)):
        found = with_gradients(
            lambda *leaves: attend_to_chosen(*leaves, chosen.to(device), scale, kernels), device, dtype
        )
    pairs = zip(found, with_gradients(formula, torch.float64), strict=True)
    return float(torch.stack([(ours.cpu() - exact).norm() / exact.norm() for ours, exact in pairs]).max())
