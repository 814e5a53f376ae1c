"""The choice of keys and the attention over them against plain formulas: in torch, and in Triton's interpreter."""

from unittest import mock

import pytest
import torch

from megatron_rl.kernels import sparse_attention
from megatron_rl.kernels.sparse_attention import TORCH_SPARSE, attend_to_chosen, choose_keys, cuda_sparse
from megatron_rl.packing.pack import build_pack
from tests.support.recent import tree_samples
from tests.support.triton import compiling_for_sm_90, interpreter

SAMPLES = [sample for sample in tree_samples()[4:] if sample.trained.any()]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def wrong_choices(kernels, dtype=torch.float32, cp=2, tp=2, count=9, scores=1000):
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
            own = query[places].to(dtype), weights[places], key.to(dtype)
            with mock.patch.object(sparse_attention, "_SCORES", scores):
                chosen = choose_keys(*own, pack.spans, part * len(places), count, kernels)
            found |= zip(places.tolist(), chosen.tolist(), strict=True)
    return [place for place in wanted if found[place] != wanted[place]]


def attention_error(kernels, dtype=torch.float32, heads=3, queries=7, count=40):
    """Return the worst error of the output and the three gradients. Queries have from one key to `count`."""
    latent, rotated, tokens = 24, 4, 50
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
        logits = torch.cat([query, query_rotated], -1) @ key.T * 0.3
        return logits.masked_fill(~is_seen, -torch.inf).softmax(-1) @ key[:, :latent]

    def with_gradients(function, dtype):
        leaves = [one.to(dtype, copy=True).requires_grad_() for one in inputs]
        output = function(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, grad.to(dtype))

    with mock.patch.object(sparse_attention, "_GATHERED", 3 * count * (latent + rotated)):
        found = with_gradients(lambda *leaves: attend_to_chosen(*leaves, chosen, 0.3, kernels), dtype)
    pairs = zip(found, with_gradients(formula, torch.float64), strict=True)
    return float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max())


@pytest.mark.parametrize(("cp", "tp", "count"), [(1, 1, 9), (2, 2, 9), (3, 2, 1), (2, 1, 50), (2, 2, 999)])
def test_a_query_chooses_its_best_ancestors_and_the_earliest_of_equals(cp, tp, count):
    assert wrong_choices(TORCH_SPARSE, cp=cp, tp=tp, count=count) == []


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_attention_and_its_gradients_match_the_formula(dtype, limit):
    assert attention_error(TORCH_SPARSE, dtype) < limit


def test_the_scores_come_in_bounded_blocks():
    sizes = []

    def priorities(query, weights, key):
        sizes.append(len(query) * len(key))
        return TORCH_SPARSE.priorities(query, weights, key)

    wrong_choices(TORCH_SPARSE._replace(priorities=priorities), cp=1, tp=1, scores=500)
    assert 400 < max(sizes) <= 500


def interpreted(dtype):
    """More heads, queries and keys than one tile has."""
    kernels = cuda_sparse()
    return wrong_choices(kernels, dtype, cp=1, scores=10**6), attention_error(kernels, dtype, heads=35, queries=4)


def test_the_triton_kernels_match_the_formulas():
    pytest.importorskip("triton")
    with interpreter() as pool:
        for dtype, limit in ((torch.float32, 1e-6), (torch.bfloat16, 1e-2)):
            wrong, error = pool.apply_async(interpreted, (dtype,)).get(200)
            assert wrong == []
            assert error < limit


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, 8), (torch.bfloat16, 128), (torch.float32, 16)])
def test_at_real_widths_they_compile_once_for_sm_90_and_fit_an_a100s_shared_memory(tmp_path, dtype, heads):
    pytest.importorskip("triton")
    kernels = cuda_sparse()
    with compiling_for_sm_90(tmp_path) as variants:
        for tokens in (1, 16, 19):
            shapes = (heads, tokens, 512), (heads, tokens, 64), (tokens, 576), (tokens, 64, 128), (tokens, 128)
            *inputs, query, key = (torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes)
            kernels.priorities(query, torch.zeros(tokens, 64), key)
            attend_to_chosen(*inputs, torch.zeros(tokens, 2048, dtype=torch.int32), 0.1, kernels).sum().backward()
            assert len(variants) == 3
    assert all(one.asm["cubin"] and one.metadata.shared <= 163 * 1024 for one in variants.values())
