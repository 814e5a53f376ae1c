"""The choice of keys and the attention over them against plain formulas: in torch, and in Triton's interpreter."""

import pytest
import torch

from megatron_rl.kernels.sparse_attention import TORCH_SPARSE, attend_to_chosen, cuda_sparse
from tests.support.sparse import attention_error, wrong_choices
from tests.support.triton import compiling_for_sm_90, interpreter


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
