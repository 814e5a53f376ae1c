import pytest
import torch

from megatron_rl.kernels.attention import sdpa_attention
from megatron_rl.kernels.cpu_attention import blockwise_cpu_attention
from megatron_rl.packing.pack import build_pack
from tests.support.models import make_samples


@pytest.mark.parametrize("kernel", [blockwise_cpu_attention, sdpa_attention])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize(("cp", "cp_rank"), [(1, 0), (3, 0), (3, 2)])
def test_kernels_match_a_dense_mask(kernel, dtype, tolerance, cp, cp_rank):
    pack = build_pack([s for s in make_samples() if s.trained.any()], share=True, cp=cp, cp_rank=cp_rank)
    generator, own = torch.Generator().manual_seed(0), len(pack.tokens)
    shapes = [(own, 4, 8), (own * cp, 2, 8), (own * cp, 2, 8), (own, 4, 8)]
    *inputs, grad = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]

    visible = torch.zeros(own, own * cp, dtype=torch.bool)
    for queries, keys, prefixes in pack.spans:
        for row in range(queries.start, queries.stop):
            visible[row, keys.start : keys.stop - (queries.stop - 1 - row)] = True
            for prefix in prefixes:
                visible[row, prefix] = True
    query, key, value = inputs[0].double(), *(tensor.double().repeat_interleave(2, 1) for tensor in inputs[1:])
    scores = (torch.einsum("qhd,khd->hqk", query, key) * 0.3).masked_fill(~visible, -torch.inf)
    wanted = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).to(dtype)

    output = kernel(*inputs, pack.spans, 0.3)
    results = [(tensor, *torch.autograd.grad(tensor, inputs, grad)) for tensor in (output, wanted)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
