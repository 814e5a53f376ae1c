"""`layer_passes.py` in Triton. Each pass is one kernel, which computes in fp32 and rounds once.

A kernel is compiled once for a model's widths. The number of tokens is never part of what it is compiled for.
"""

from megatron_rl.kernels.fused.activation import activate, activate_gradient
from megatron_rl.kernels.fused.experts import add_expert_gradients, sum_copies
from megatron_rl.kernels.fused.norm_rope import norm_rope, norm_rope_gradient
from megatron_rl.kernels.layer_passes import LayerPasses

TRITON_LAYER_PASSES = LayerPasses(
    norm_rope=norm_rope,
    norm_rope_gradient=norm_rope_gradient,
    swiglu=activate,
    swiglu_gradient=activate_gradient,
    activate=activate,
    activate_gradient=activate_gradient,
    sum_copies=sum_copies,
    add_expert_gradients=add_expert_gradients,
)
