import itertools

import pytest
import torch

from megatron_rl.kernels import products
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.products import add_product, product
from tests.support.onednn import everything_on_onednn, needs_onednn

pytestmark = needs_onednn

STRIDES = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "slice": lambda rows, columns: torch.randn(rows + 1, 2 * columns + 1)[1:, 1::2],
    "expanded": lambda rows, columns: torch.randn(rows, 1).expand(rows, columns),
}


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted.float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("left_kind", STRIDES)
@pytest.mark.parametrize("right_kind", STRIDES)
def test_products_match_fp64_for_any_strides(left_kind, right_kind):
    torch.manual_seed(0)
    with everything_on_onednn():
        for rows, inner, columns in itertools.product((0, 1, 14, 30), repeat=3):
            left, right = STRIDES[left_kind](rows, inner), STRIDES[right_kind](inner, columns)
            wanted, start = left.double() @ right.double(), torch.randn(rows, columns)
            assert_close(product(left, right), wanted)
            assert_close(product(left[:, None], right), wanted[:, None])
            assert_close(add_product(start.clone(), left, right, factor=0.5), start + 0.5 * wanted)
            assert_close(add_product(start * torch.nan, left, right, keep=False, factor=0.5), 0.5 * wanted)


def test_adding_to_a_total_needs_room_for_only_one_block():
    with everything_on_onednn() as onednn:
        add_product(torch.zeros(40, 30), torch.ones(40, 20), torch.ones(20, 30))
        assert max(size for call in onednn.call_args_list for one in call.args[:2] for size in one.shape) == 13


def test_small_products_other_types_and_a_disabled_onednn_stay_with_torch():
    square = torch.ones(8, 8)
    with everything_on_onednn() as onednn:
        products.LEAST_WORK = 8**3
        product(square[1:], square)
        product(square.bfloat16(), square.bfloat16())
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            product(square, square)
        assert not onednn.called
        product(square, square)


def test_a_product_that_autograd_records_has_a_gradient():
    left, right = torch.ones(3, 4, requires_grad=True), torch.ones(4, 5)
    with everything_on_onednn():
        product(left.detach(), right)
        product(left, right).sum().backward()
    assert_close(left.grad, torch.full((3, 4), 5))


def test_autocast_rounds_no_block_of_a_total():
    left, right = torch.randn(2, 14, 14, generator=torch.Generator().manual_seed(0))
    with everything_on_onednn():
        products.LEAST_WORK = 13**3  # which the blocks at the edges do not reach
        wanted = add_product(torch.zeros(14, 14), left, right)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(add_product(torch.zeros(14, 14), left, right), wanted)


def test_all_three_products_of_the_head_go_to_onednn():
    head = Head(weight=torch.ones(8, 4, requires_grad=True), vocab_size=8, temperature=1, chunk_tokens=2)
    with everything_on_onednn() as onednn:
        head.logprobs(torch.ones(2, 4, requires_grad=True), torch.zeros(2, 1, dtype=torch.long)).sum().backward()
    assert onednn.call_count == 3
