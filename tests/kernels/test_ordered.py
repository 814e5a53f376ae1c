"""True On-Policy mode's kernels for CUDA: in Triton's interpreter, and compiled for sm_90."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu_check import exact_kernels as checks
from benchmarks.gpu_check.exact_kernels import REAL, SMALL, branches, random_maker, sequences_of, unaligned
from megatron_rl.kernels.exact.interface import RANK_COUNTS, Sequences, Split
from tests.support.triton import compiling_for_sm_90, interpreter

pytest.importorskip("triton")

from megatron_rl.kernels.exact.ordered import ORDERED_KERNELS as KERNELS
from megatron_rl.kernels.exact.ordered.products import add_branches

# Half a unit in the last place is 4e-3 in bf16, and an expert rounds three times.
TOLERANCES = {"float32": 1e-6, "bfloat16": 6e-3}
H100_SHARED_BYTES = 227 << 10


@pytest.fixture(scope="module")
def interpret():
    with interpreter() as pool:
        yield lambda function, *args: pool.apply_async(function, args).get(200)


def findings(dtype):
    return checks.findings(KERNELS, SMALL, random_maker("cpu", dtype), tp=True)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_no_bit_depends_on_the_batch_the_pool_or_tp_and_every_kernel_is_close_to_fp64(interpret, dtype):
    found = interpret(findings, dtype)
    assert {name: one for name, one in found.items() if one.unequal or not one.error < TOLERANCES[dtype]} == {}


def shares_changed_by_other_orders():
    random = random_maker("cpu", "bfloat16")
    rows, weight = random(20, SMALL.mlp), random(SMALL.hidden, SMALL.mlp)
    tree = KERNELS.linear(rows, weight, split=Split(), dtype=torch.float32)
    # The last query sees every key, so their order changes nothing but the blocks, as left padding would.
    query, key, value = (random(count, 16, 8).float() for count in (1, 100, 100))
    first, second = (
        KERNELS.attention(query, key, value, sequences_of([1], [torch.arange(100).roll(by)]), 0.3)[0] for by in (0, 3)
    )
    pairs = (
        (functools.reduce(torch.add, branches(rows, weight, 4)), tree),  # as a ring would add the ranks
        (KERNELS.linear(rows, weight, dtype=torch.float32), tree),
        (first, second),
    )
    for one, other in pairs:
        torch.testing.assert_close(one, other, atol=1e-4, rtol=0)
    return [float((one != other).float().mean()) for one, other in pairs]


def test_the_interpreter_would_show_another_order_of_a_sum(interpret):
    assert min(interpret(shares_changed_by_other_orders)) > 0.2


def odd_axes_agree():
    random, agree = random_maker("cpu", "float32"), []
    for width, ranks in ((36, 2), (36, 4), (6, 2), (8, 8)):
        rows, weight = random(3, width), random(50, width)
        whole = KERNELS.linear(rows, weight, split=Split())
        torch.testing.assert_close(whole, rows @ weight.T)
        agree.append(torch.equal(add_branches(branches(rows, weight, ranks)), whole))
    return agree


def test_a_short_axis_or_one_that_eight_does_not_divide_has_one_tree_too(interpret):
    assert all(interpret(odd_axes_agree))


def every_kernel(place, count, dtype="bfloat16"):
    """Call each kernel on `count` rows, with each operand laid out by `place`."""
    random = random_maker("cpu", dtype)
    rows, heads, scores = place(random(count, 16)), place(random(count, 2, 8)), place(random(count, 16).float())
    weights, order = place(random(3, 3, 16)), torch.arange(count)
    return [
        KERNELS.linear(rows, place(random(3, 16))),
        KERNELS.grouped_linear(rows, weights, torch.tensor([0, count // 2, count], dtype=torch.int32), split=Split()),
        KERNELS.norm(heads, random(8), 1e-6),
        KERNELS.rotate(heads, *random(2, count, 4).float()),
        KERNELS.swiglu(rows, random(count).float()),
        KERNELS.softmax(scores),
        KERNELS.sum_rows(rows, order[:, None]),
        *KERNELS.attention(heads, heads, heads, sequences_of([count], [order.int()]), 0.3),
        *KERNELS.log_norm(scores, None),
    ]


def far_apart(tensor):
    """The third row starts at entry 2^31. Pages that nothing touches take no memory."""
    spread = tensor.new_empty(2**31 + tensor[0].numel()).as_strided(tensor.shape, (2**30, *tensor.stride()[1:]))
    return spread.copy_(tensor)


def results_far_apart_and_adjacent():
    return every_kernel(far_apart, 3), every_kernel(torch.clone, 3)


def test_offsets_of_more_than_31_bits_reach_their_rows(interpret):
    torch.testing.assert_close(*interpret(results_far_apart_and_adjacent), rtol=0, atol=0)


def test_a_call_may_have_no_rows(interpret):
    assert {len(result) for result in interpret(every_kernel, unaligned, 0)} == {0}


def test_three_ranks_are_refused():
    with pytest.raises(ValueError, match=r"one of \(1, 2, 4, 8\) ranks, and not 3"):
        KERNELS.linear(torch.ones(1, 8), torch.ones(1, 8), split=Split(SimpleNamespace(size=lambda: 3)))


def launch_at_real_sizes(dtype, tokens, sizes=REAL):
    def empty(*shape):
        return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")

    for _, case in checks.row_cases(KERNELS, sizes._replace(tokens=tokens), empty):
        case.kernel(*case.inputs)
    branches(empty(tokens, sizes.mlp), empty(sizes.hidden, sizes.mlp), max(RANK_COUNTS))
    index, pool = empty(2 * tokens + 1).long()[tokens:], empty(tokens, sizes.kv_heads, sizes.head_width)
    sequences = Sequences(index, index[1:], index[1:], index.int())
    KERNELS.attention(empty(tokens, sizes.heads, sizes.head_width), pool, pool, sequences, 0.1)


def check_variants(variants, dtype):
    assert len({variant.name for variant in variants}) == 8
    for variant in variants:
        assert variant.asm["cubin"]
        assert variant.metadata.shared <= H100_SHARED_BYTES
        assert not variant.metadata.enable_fp_fusion
        assert not re.search(r"tf32|div\.(full|approx)|sqrt\.approx|rcp\.approx|\batom\.", variant.asm["ptx"])
        has_products = variant.name in ("_product", "_attention")
        assert ("wgmma" in variant.asm["ptx"]) == (has_products and dtype == "bfloat16")
        # The interpreter cannot show how a GPU's threads would share a longer sum of floats.
        sums = re.findall(r"arith\.addf.*\n.*tt\.reduce\.return.*\n.*\(tensor<(\S+)>\)", variant.asm["ttir"])
        assert all(shape.endswith("x2xf32") for shape in sums)
        assert bool(sums) == (variant.name in ("_norm", "_softmax", "_attention"))


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=[pytest.mark.slow, pytest.mark.large])])
def test_every_kernel_compiles_for_sm_90_with_one_order_and_a_new_length_compiles_nothing(tmp_path, dtype):
    with compiling_for_sm_90(tmp_path) as variants:
        counts = []
        for tokens in (37, 1, 32768):
            launch_at_real_sizes(dtype, tokens)
            counts.append(len(variants))
    assert counts == [counts[0]] * 3
    check_variants(variants.values(), dtype)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("hidden", "mlp", "head_width"), [(1024, 3072, 64), (8192, 28672, 256), (1536, 8960, 96)])
def test_other_widths_compile_for_sm_90(tmp_path, hidden, mlp, head_width, dtype):
    with compiling_for_sm_90(tmp_path) as variants:
        launch_at_real_sizes(dtype, 37, REAL._replace(hidden=hidden, mlp=mlp, head_width=head_width))
    check_variants(variants.values(), dtype)
