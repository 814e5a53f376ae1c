from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.kernels import cpu_attention
from megatron_rl.kernels import varlen_attention as varlen
from megatron_rl.kernels.attention import sdpa_attention
from megatron_rl.kernels.cpu_attention import blockwise_cpu_attention
from megatron_rl.kernels.varlen_attention import IndexedSpans, varlen_attention
from tests.support.attention import LAYOUTS, beside_a_dense_mask, masked_scores, mix, operands, packed, tree

FORWARD, BACKWARD = torch.ops.aten._flash_attention_forward.default, torch.ops.aten._flash_attention_backward.default
PRECISIONS = [(torch.float32, 1e-5), (torch.bfloat16, 6e-2)]


def assert_matches_a_dense_mask(kernel, spans, keys, dtype, tolerance, widths=(8, 8)):
    torch.testing.assert_close(*beside_a_dense_mask(kernel, spans, keys, dtype, widths), atol=tolerance, rtol=tolerance)


class FlashInPlainTorch(TorchDispatchMode):
    """Computes what the two CUDA operators do, and refuses what they refuse."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator not in (FORWARD, BACKWARD):
            return operator(*args, **(kwargs or {}))
        self.calls.append(operator)
        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        return (self.forward if operator is FORWARD else self.backward)(**named)

    def scores(self, query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, scale):
        assert query.dtype == key.dtype == value.dtype == torch.bfloat16
        assert cum_seq_q.dtype == cum_seq_k.dtype == torch.int32
        assert (key.shape, query.shape[2] % 8, dropout_p) == ((*value.shape[:2], query.shape[2]), 0, 0)
        assert (value.shape, cum_seq_q[-1], cum_seq_k[-1]) == (key.shape, len(query), len(key))
        assert query.stride(2) == key.stride(2) == value.stride(2) == 1
        visible = torch.zeros(len(query), len(key), dtype=torch.bool)
        for rows, columns in zip(pairwise(cum_seq_q.tolist()), pairwise(cum_seq_k.tolist()), strict=True):
            block = visible[slice(*rows), slice(*columns)].fill_(True)
            assert 0 < block.shape[0] <= max_q
            assert 0 < block.shape[1] <= max_k
            if is_causal:  # the last query sees the last key
                block.tril_(block.shape[1] - block.shape[0])
        return masked_scores(query, key, visible, scale)

    def forward(self, return_debug_mask, **named):
        scores, value = self.scores(**named), named["value"]
        output = mix(scores.softmax(-1), value).to(value.dtype)
        return output, scores.logsumexp(-1).float(), *(torch.empty(0) for _ in range(3))

    def backward(self, grad_out, out, logsumexp, rng_state, unused, **named):
        query, key, value = (named[name].double() for name in ("query", "key", "value"))
        grad, group = grad_out.double(), query.shape[1] // key.shape[1]
        weights = (self.scores(**named) - logsumexp[..., None]).exp()
        by_weight = torch.einsum("qhd,khd->hqk", grad, value.repeat_interleave(group, 1))
        by_product = weights * (by_weight - (grad * out).sum(-1).T[..., None]) * named["scale"]
        per_head = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((by_product, query), (weights, grad)))
        grads = mix(by_product, key), *(part.unflatten(1, (-1, group)).sum(2) for part in per_head)
        return tuple(part.to(out.dtype) for part in grads)


@pytest.mark.parametrize("kernel", [blockwise_cpu_attention, sdpa_attention])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_match_a_dense_mask(kernel, dtype, tolerance, layout):
    assert_matches_a_dense_mask(kernel, *LAYOUTS[layout](), dtype, tolerance)


@pytest.mark.parametrize("longest", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_causal_blocks_are_cut_without_changing_the_result(layout, longest, monkeypatch):
    monkeypatch.setattr(cpu_attention, "LONGEST_CAUSAL", longest)
    spans, keys = LAYOUTS[layout]()
    assert all(rows.stop - rows.start <= longest for rows, _, causal in cpu_attention._blocks(spans) if causal)
    assert_matches_a_dense_mask(blockwise_cpu_attention, spans, keys, *PRECISIONS[0], (12, 6))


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
    assert all(len(call.keys) <= 14 or len(call.sizes[0]) == 2 for call in calls)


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
