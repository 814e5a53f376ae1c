import pytest
import torch
import torch.nn.functional as F

from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES as PASSES
from megatron_rl.kernels.layer_passes import Norm
from megatron_rl.kernels.norm_rope import rms_norm
from megatron_rl.kernels.swiglu import swiglu
from tests.support.elementwise import ELEMENTWISE, beside_its_formula


def outcome(function, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    slope = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [tensor.float() for tensor in (output, *torch.autograd.grad(output, inputs, slope.to(output.dtype)))]


@pytest.mark.parametrize("shape", [(7, 1, 37), (5, 1, 3, 16), (0, 1, 8)])
def test_rms_norm_matches_torch_in_double_precision(shape):
    torch.manual_seed(0)
    hidden, weight = (3 * torch.randn(*shape[:-1], 2 * shape[-1]) + 1)[..., : shape[-1]], torch.randn(shape[-1])
    expected = outcome(lambda x, w: F.rms_norm(x, w.shape, w, 0.01), hidden.double(), weight.double())
    torch.testing.assert_close(outcome(lambda x, w: rms_norm(x, Norm(w, 0.01), PASSES), hidden, weight), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swiglu_matches_its_formula(dtype):
    torch.manual_seed(0)
    both = (4 * torch.randn(9, 1, 74)).to(dtype)
    wanted = outcome(lambda x: F.silu(x[..., :37]) * x[..., 37:], both)
    torch.testing.assert_close(outcome(lambda x: swiglu(x, PASSES), both), wanted)


def test_a_second_backward_pass_through_swiglu_is_an_error():
    total = swiglu(torch.ones(2, 4, requires_grad=True) * 2, PASSES).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("tokens", [0, 37])
@pytest.mark.parametrize("case", ELEMENTWISE)
def test_kernels_match_their_formulas_in_a_models_memory_layout(case, tokens):
    assert beside_its_formula(case, PASSES, torch.float32, tokens=tokens) < 1e-6
