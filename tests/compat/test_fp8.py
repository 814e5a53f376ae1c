"""What our plugin adds to the end of an FP8 server's load. The layers have the attributes that SGLang sets."""

from types import SimpleNamespace

import pytest
import torch

from megatron_rl.compat.sglang.fp8 import _marking, _with_first_cache_scales


@pytest.mark.parametrize(
    ("derived", "cause"), [("hpc_ops_w13_weight_scale", "hpc_ops"), ("mega_l1_weights", "megamoe"), ("other", None)]
)
def test_experts_whose_kernel_keeps_the_first_weights_refuse_updates(derived, cause):
    process = _marking(lambda method, layer: setattr(layer, derived, torch.ones(1)))
    process(SimpleNamespace(use_marlin=False, use_mxfp8=False), layer := torch.nn.Module())
    error = getattr(layer, "_derived_weight_cache_error", None)
    assert cause in error if cause else error is None


def test_the_caches_scales_outlast_a_release_of_the_weights():
    def read(method, layer):
        layer.k_scale_float, layer.v_scale_float = float(layer.k_scale), float(layer.v_scale)

    layer = SimpleNamespace(k_scale=torch.tensor(1.0), v_scale=torch.tensor(0.5), k_scale_float=None)
    process = _with_first_cache_scales(read)
    process(None, layer)
    layer.k_scale.fill_(3e7)
    layer.v_scale.fill_(torch.nan)
    process(None, layer)
    assert (layer.k_scale, layer.v_scale) == (layer.k_scale_float, layer.v_scale_float) == (1.0, 0.5)
