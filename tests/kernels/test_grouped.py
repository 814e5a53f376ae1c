import pytest
import torch
import torch.nn.functional as F

from megatron_rl.kernels import grouped


def assert_matches_a_loop(counts, outputs, inputs, dtype=torch.float32, tolerance=1e-5, **options):
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(counts), inputs), (len(counts), outputs, inputs), (sum(counts), outputs)]
    tokens, weights, grad = (torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes)
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    wanted = torch.cat([x.double() @ w.double().T for x, w in zip(tokens.split(counts), weights, strict=True)])
    pair = grouped.grouped_linear(tokens, weights, ends, **options), wanted.to(dtype)
    results = [(product, *torch.autograd.grad(product, (tokens, weights), grad)) for product in pair]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("outputs", "inputs"), [(16, 32), (3, 32), (16, 3)])
@pytest.mark.parametrize("counts", [[0, 5, 0, 11, 0], [1, 0], [0, 0]], ids=str)
def test_any_counts_and_widths_match_a_loop(counts, outputs, inputs, dtype, tolerance):
    assert_matches_a_loop(counts, outputs, inputs, dtype, tolerance)


def test_an_idle_experts_gradient_is_zero_even_where_the_kernel_leaves_it_unwritten(monkeypatch):
    real = F.grouped_mm

    def leaves_it_unwritten(tokens, weights, offs):
        weights = weights.view_as(weights)
        weights.register_hook(lambda grad: grad.index_fill(0, torch.tensor([0, 2]), torch.nan))
        return real(tokens, weights, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", leaves_it_unwritten)
    assert_matches_a_loop([0, 5, 0, 11], 16, 32, clear_idle=True)
