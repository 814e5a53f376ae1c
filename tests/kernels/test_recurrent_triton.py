"""The recurrent layers' Triton kernels compile for sm_90 at Qwen3.5's widths. The rehearsal checks their numbers."""

from unittest import mock

import pytest
import torch

from megatron_rl.device import Device
from megatron_rl.kernels.delta_rule import fla_delta_rule
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES
from megatron_rl.kernels.lineage import Lineage, tree_scan
from tests.support.recurrences import delta_rule_operands, forked_pack
from tests.support.triton import compiling_for_sm_90, last_configuration

pytest.importorskip("triton")

from triton.runtime.autotuner import Autotuner

from megatron_rl.kernels.fused.convolution import TRITON_CONVOLUTION


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_convolution_compiles_once_for_any_number_of_tokens(tmp_path, has_bias):
    weight = torch.zeros(8192, 4, dtype=torch.bfloat16)
    with compiling_for_sm_90(tmp_path) as variants:
        for tokens in (37, 1, 16):
            rows, bias = weight.new_zeros(tokens, len(weight)), weight.new_zeros(len(weight)) if has_bias else None
            operands = rows, weight, bias, torch.zeros(tokens, dtype=torch.int32)
            TRITON_CONVOLUTION.convolve_gradient(TRITON_CONVOLUTION.convolve(*operands), *operands)
    assert len([one for one in variants.values() if "ld.global.v4.b32" in one.asm["ptx"]]) == len(variants) == 3


@pytest.mark.slow
@pytest.mark.large
def test_fla_compiles_for_our_dtypes(tmp_path):
    """The interpreter would not notice a product of a bf16 and an fp32 tile."""
    pytest.importorskip("fla.ops")  # first, or it would take the compiler's target for a GPU
    pack = forked_pack()
    leaves = [one.requires_grad_() for one in delta_rule_operands(len(pack.key_order), torch.bfloat16, 128, 128)]
    untuned = mock.patch.object(Autotuner, "prune_configs", last_configuration(Autotuner.prune_configs))
    with untuned, compiling_for_sm_90(tmp_path) as variants:
        lineage = Lineage(pack, Device(torch.device("cpu")))
        tree_scan(fla_delta_rule, leaves, lineage, TORCH_LAYER_PASSES).sum().backward()
    assert all(one.asm["cubin"] for one in variants.values())
    assert any("bwd" in one.name for one in variants.values())
