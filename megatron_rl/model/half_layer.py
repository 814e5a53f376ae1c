"""A layer that is only attention or only an MLP, as in Nemotron-H."""

from dataclasses import replace

from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_rl.bridges.layer_specs import LayerSpec


def half_layer(spec: LayerSpec, whole: ModuleSpec) -> ModuleSpec:
    """The missing half hands its input on, and has no step that would add the residual to it."""
    if spec.mlp == "none":
        parts = replace(whole.submodules, pre_mlp_layernorm=IdentityOp, mlp=IdentityOp, mlp_bda=IdentityFuncOp)
    else:
        parts = replace(whole.submodules, input_layernorm=IdentityOp, self_attention=IdentityOp)
        parts.self_attn_bda = IdentityFuncOp
    return replace(whole, submodules=parts)
