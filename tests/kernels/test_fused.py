"""The layers' Triton kernels against their torch twins: in Triton's interpreter, and compiled for sm_90."""

import re

import pytest
import torch

from megatron_rl.kernels.copies import index_copies
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES
from megatron_rl.kernels.swiglu import swiglu
from tests.support.elementwise import ELEMENTWISE, largest_distance, results
from tests.support.triton import compiling_for_sm_90, interpreter

pytest.importorskip("triton")

from megatron_rl.kernels.fused import TRITON_LAYER_PASSES

# Half a unit in the last place is 4e-3 in bf16, and the twins round more often than the kernels do.
TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 1e-2}
REAL_SIZES = ("norm", "norm-wide", "rope", "rope-partial", "heads", "heads-without-norms")


def distances(case, dtype, tokens):
    """Return how far the kernels are from their twins, and from the formula."""
    found, wanted = results(case, TRITON_LAYER_PASSES, dtype, tokens=tokens)
    twins, _ = results(case, TORCH_LAYER_PASSES, dtype, tokens=tokens)
    return largest_distance(found, twins), largest_distance(found, wanted)


def sums_onto_a_total(passes):
    values = torch.arange(40.0).view(5, 8).bfloat16()
    return passes.sum_copies(values, index_copies(torch.tensor([3, 0, 3, 3, 0]), 5), torch.full((5, 8), 1e-3))


def backward_twice():
    total = swiglu(torch.ones(2, 4, requires_grad=True) * 2, TRITON_LAYER_PASSES).sum()
    total.backward(retain_graph=True)
    total.backward()


@pytest.fixture(scope="module")
def interpret():
    with interpreter() as pool:
        yield lambda function, *args: pool.apply_async(function, args).get(200)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("case", ELEMENTWISE)
def test_interpreted_kernels_match_their_twins_and_their_formulas(interpret, case, dtype):
    for tokens in (0, 1, 37):
        assert max(interpret(distances, case, dtype, tokens)) < TOLERANCES[dtype]


def test_copies_add_onto_a_total_as_in_the_twin(interpret):
    found = interpret(sums_onto_a_total, TRITON_LAYER_PASSES)
    torch.testing.assert_close(found, sums_onto_a_total(TORCH_LAYER_PASSES), rtol=0, atol=0)


def test_a_second_backward_pass_through_swiglu_is_an_error(interpret):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        interpret(backward_twice)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_kernel_compiles_for_sm_90_and_a_new_number_of_tokens_compiles_nothing(tmp_path, dtype):
    cases = *REAL_SIZES, "heads-partial", "swiglu", "swiglu-weighted", "copies", "experts"
    cases += "gelu", "relu2-weighted", "clamped-weighted"
    with compiling_for_sm_90(tmp_path) as variants:
        counts = []
        for tokens in (37, 1, 16):
            for case in cases:
                results(case, TRITON_LAYER_PASSES, dtype, tokens=tokens)
            sums_onto_a_total(TRITON_LAYER_PASSES)
            counts.append(len(variants))
    assert counts == [counts[0]] * 3
    assert len({variant.name for variant in variants.values() if variant.asm["cubin"]}) == len(set(TRITON_LAYER_PASSES))
    [experts] = [variant for variant in variants.values() if variant.name == "_add_expert_gradients"]
    assert experts.metadata.shared <= 99 << 10
    assert ("wgmma" in experts.asm["ptx"]) == (dtype == torch.bfloat16)  # in fp32 the tensor cores would round


def test_the_clamped_swiglu_loads_and_stores_its_pairs_in_whole_words(tmp_path):
    with compiling_for_sm_90(tmp_path) as variants:
        results("clamped", TRITON_LAYER_PASSES, torch.bfloat16)
    moves = [re.findall(r"(?:ld|st)\.global\S*", variant.asm["ptx"]) for variant in variants.values()]
    assert [set(own) for own in moves] == [{"ld.global.v4.b32", "st.global.v4.b32"}] * 2


def test_at_real_widths_the_norm_and_rope_load_whole_words(tmp_path):
    """Triton loads entry by entry wherever it cannot prove that addresses are adjacent and aligned."""
    with compiling_for_sm_90(tmp_path) as variants:
        for case in REAL_SIZES:
            results(case, TRITON_LAYER_PASSES, torch.bfloat16)
    for variant in variants.values():  # a thread may load one entry of the norm's weight, and one of its partner's
        loads = re.findall(r"ld\.global\S*", variant.asm["ptx"])
        assert len(loads) - loads.count("ld.global.v4.b32") <= 2 < len(loads)
