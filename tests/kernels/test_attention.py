from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from megatron_rl.errors import InputError
from megatron_rl.kernels import tiled_attention as tiled
from megatron_rl.kernels import varlen_attention as varlen
from megatron_rl.kernels.attention import sdpa_attention
from megatron_rl.kernels.cpu_attention import blockwise_cpu_attention
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES
from megatron_rl.kernels.varlen_attention import IndexedSpans
from tests.support.attention import LAYOUTS, beside_a_dense_mask, fan, operands, packed, tree
from tests.support.pretend_gpu.operators import EMULATIONS

FORWARD, BACKWARD = torch.ops.aten._flash_attention_forward.default, torch.ops.aten._flash_attention_backward.default
PRECISIONS = [(torch.float32, 1e-5), (torch.bfloat16, 6e-2)]
# The window, and the dtype of the sinks. The tree's root has 5 tokens, and no sequence has 100.
OPTIONS = [(1, None), (1, torch.float32), (3, None), (7, torch.bfloat16), (100, None), (None, torch.float32)]
varlen_attention = partial(varlen.varlen_attention, passes=TORCH_LAYER_PASSES)


def assert_matches_a_dense_mask(kernel, spans, keys, dtype, tolerance, widths=(8, 8), **options):
    sides = beside_a_dense_mask(kernel, spans, keys, dtype, widths, **options)
    torch.testing.assert_close(*sides, atol=tolerance, rtol=tolerance)


class FlashInPlainTorch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.addmm.dtype_out:
            return EMULATIONS[operator](*args, **kwargs)
        if operator not in (FORWARD, BACKWARD):
            return operator(*args, **(kwargs or {}))
        self.calls.append(operator)
        return EMULATIONS[operator](*args, **kwargs)


@pytest.mark.parametrize("kernel", [blockwise_cpu_attention, sdpa_attention])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_match_a_dense_mask(kernel, dtype, tolerance, layout):
    assert_matches_a_dense_mask(kernel, *LAYOUTS[layout](), dtype, tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cpus_kernel_takes_keys_and_values_of_two_widths(layout):
    assert_matches_a_dense_mask(blockwise_cpu_attention, *LAYOUTS[layout](), *PRECISIONS[0], (12, 6))


@pytest.mark.parametrize("widths", [(8, 8), (12, 6), (8, 16)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_varlen_call_each_way_matches_a_dense_mask(layout, widths):
    with FlashInPlainTorch() as flash:
        assert_matches_a_dense_mask(varlen_attention, *LAYOUTS[layout](), *PRECISIONS[1], widths)
    assert flash.calls == [FORWARD, BACKWARD]


def test_varlen_attention_takes_fp32():
    assert_matches_a_dense_mask(varlen_attention, *tree(), *PRECISIONS[0], (12, 6))


@pytest.mark.parametrize("layout", ["shared", "unshared", "cp-last", "tree"])
def test_too_many_gathered_keys_take_further_calls(layout, monkeypatch):
    monkeypatch.setattr(varlen, "MOST_KEYS", 14)
    spans, keys = LAYOUTS[layout]()
    with FlashInPlainTorch():
        assert_matches_a_dense_mask(varlen_attention, spans, keys, *PRECISIONS[1])
    calls = IndexedSpans(spans).calls(torch.empty(keys))
    assert len(calls) > 1
    assert all(len(call.keys.sources) <= 14 or len(call.sizes[0]) == 2 for call in calls)


def test_the_index_is_built_once_and_copies_no_keys_of_an_unshared_pack():
    spans, keys = packed(share=False)
    spans, key = IndexedSpans(spans), torch.empty(keys)
    assert spans.calls(key) is spans.calls(key)
    assert [call.keys for call in spans.calls(key)] == [None]


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("layout", ["unshared", "cp-last"])
def test_the_real_operators_take_the_arguments_and_no_value_is_read_on_the_host(layout, window):
    """Meta tensors have no values to read."""
    spans, keys = LAYOUTS[layout]()
    *inputs, grad = operands(spans, keys, torch.bfloat16, (192, 128), "meta")
    output = varlen_attention(*inputs, spans, 0.3, window=window)
    found = [(tensor.shape, tensor.dtype) for tensor in (output, *torch.autograd.grad(output, inputs, grad))]
    assert found == [(tensor.shape, tensor.dtype) for tensor in (grad, *inputs)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_and_sinks_match_a_dense_mask_in_tiles_of_a_few_tokens(layout, monkeypatch):
    monkeypatch.setattr(tiled, "TILE_QUERIES", 3)
    monkeypatch.setattr(tiled, "TILE_KEYS", 4)
    for window, sinks in OPTIONS:
        options = {"window": window, "sinks": sinks and torch.float32}
        assert_matches_a_dense_mask(sdpa_attention, *LAYOUTS[layout](), *PRECISIONS[0], (12, 6), **options)


@pytest.mark.parametrize("kernel", [blockwise_cpu_attention, sdpa_attention, varlen_attention])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_each_kernel_takes_a_window_or_sinks_or_both(kernel, dtype, tolerance):
    with FlashInPlainTorch():
        for options in ({"window": 3}, {"sinks": torch.float32}, {"window": 7, "sinks": dtype}):
            assert_matches_a_dense_mask(kernel, *tree(), dtype, tolerance, **options)


@pytest.mark.parametrize("most_keys", [varlen.MOST_KEYS, 14])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_and_sinks_match_a_dense_mask_in_the_flash_kernel(layout, most_keys, monkeypatch):
    monkeypatch.setattr(varlen, "MOST_KEYS", most_keys)
    for window, sinks in OPTIONS:
        with FlashInPlainTorch() as flash:
            options = {"window": window, "sinks": sinks}
            assert_matches_a_dense_mask(varlen_attention, *LAYOUTS[layout](), *PRECISIONS[1], (12, 6), **options)
        assert set(flash.calls) == {FORWARD, BACKWARD}


@pytest.mark.parametrize(("width", "calls"), [(256, [FORWARD, BACKWARD]), (512, [])])
@pytest.mark.parametrize("options", [{}, {"window": 3}])
def test_only_heads_that_fit_go_to_the_flash_kernel(width, calls, options):
    with FlashInPlainTorch() as flash:
        assert_matches_a_dense_mask(varlen_attention, *tree(), *PRECISIONS[1], (width, width), **options)
    assert flash.calls == calls


def test_wide_heads_take_fewer_tiles_where_a_rank_has_few_heads(monkeypatch):
    monkeypatch.setattr(tiled, "TILE_QUERIES", 2)
    monkeypatch.setattr(tiled, "TILE_KEYS", 8)

    def products(heads):
        spans, keys = fan(64, 0, 1)
        query, key = (torch.empty(keys, count, 512, dtype=torch.bfloat16) for count in (heads, 1))
        with mock.patch.object(tiled, "add_product") as product:
            varlen_attention(query, key, key, spans, 0.3)
        return product.call_count

    assert products(32) == 2 * products(16) == 4 * products(8) == 4 * products(1)
    with FlashInPlainTorch():
        assert_matches_a_dense_mask(varlen_attention, *tree(3), *PRECISIONS[1], (512, 512))


def test_each_window_has_an_index_that_gathers_only_the_keys_in_reach():
    spans, keys = fan(100, 3, 10)
    spans, key = IndexedSpans(spans), torch.empty(keys)
    assert [len(spans.calls(key, window)[0].keys.sources) for window in (None, 5)] == [430, 142]
    assert spans.calls(key, 5) is spans.calls(key, 5)


def test_the_arithmetic_under_a_window_is_linear_in_the_tokens():
    def arithmetic(prompt):
        spans, keys = fan(prompt, 2, prompt // 2)
        *inputs, grad = operands(spans, keys, torch.float32)
        with FlopCounterMode(display=False) as counter:
            sdpa_attention(*inputs, spans, 0.3, window=16).backward(grad)
        return counter.get_total_flops()

    assert 0 < arithmetic(1024) < 2.1 * arithmetic(512)


@pytest.mark.parametrize("kernel", [blockwise_cpu_attention, varlen_attention])
def test_an_empty_window_is_refused(kernel):
    spans, keys = tree()
    with pytest.raises(InputError, match="window of 0 holds no key"):
        kernel(*operands(spans, keys, torch.bfloat16)[:3], spans, 0.3, window=0)
