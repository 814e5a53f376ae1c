"""A server whose kernel would not follow an FP8 update says so. The attributes are those that SGLang's kernels set."""

from types import SimpleNamespace

import pytest
import torch

from megatron_rl.compat.sglang.fp8 import _marking


@pytest.mark.parametrize(
    ("derived", "cause"), [("hpc_ops_w13_weight_scale", "hpc_ops"), ("mega_l1_weights", "megamoe"), ("other", None)]
)
def test_experts_whose_kernel_keeps_the_first_weights_refuse_updates(derived, cause):
    process = _marking(lambda method, layer: setattr(layer, derived, torch.ones(1)))
    process(SimpleNamespace(use_marlin=False, use_mxfp8=False), layer := torch.nn.Module())
    error = getattr(layer, "_derived_weight_cache_error", None)
    assert cause in error if cause else error is None
