from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.kernels import varlen_attention as varlen
from megatron_rl.kernels.attention import sdpa_attention
from megatron_rl.kernels.cpu_attention import blockwise_cpu_attention
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES
from megatron_rl.kernels.varlen_attention import IndexedSpans
from tests.support.attention import LAYOUTS, beside_a_dense_mask, operands, packed, tree
from tests.support.pretend_gpu.operators import EMULATIONS

FORWARD, BACKWARD = torch.ops.aten._flash_attention_forward.default, torch.ops.aten._flash_attention_backward.default
PRECISIONS = [(torch.float32, 1e-5), (torch.bfloat16, 6e-2)]
varlen_attention = partial(varlen.varlen_attention, passes=TORCH_LAYER_PASSES)


def assert_matches_a_dense_mask(kernel, spans, keys, dtype, tolerance, widths=(8, 8)):
    torch.testing.assert_close(*beside_a_dense_mask(kernel, spans, keys, dtype, widths), atol=tolerance, rtol=tolerance)


class FlashInPlainTorch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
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


@pytest.mark.parametrize("layout", ["unshared", "cp-last"])
def test_the_real_operators_take_the_arguments_and_no_value_is_read_on_the_host(layout):
    """Meta tensors have no values to read."""
    spans, keys = LAYOUTS[layout]()
    *inputs, grad = operands(spans, keys, torch.bfloat16, (192, 128), "meta")
    output = varlen_attention(*inputs, spans, 0.3)
    found = [(tensor.shape, tensor.dtype) for tensor in (output, *torch.autograd.grad(output, inputs, grad))]
    assert found == [(tensor.shape, tensor.dtype) for tensor in (grad, *inputs)]
