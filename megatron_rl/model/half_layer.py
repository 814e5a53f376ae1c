"""A layer that is only attention or only an MLP, as in Nemotron-H."""

from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_rl.bridges.layer_specs import LayerSpec


def half_layer(spec: LayerSpec, whole: ModuleSpec) -> ModuleSpec:
    raise NotImplementedError  # DRAFT
