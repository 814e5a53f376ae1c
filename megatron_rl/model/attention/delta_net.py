"""Gated DeltaNet."""

from typing import Any

from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_rl.bridges.specs.delta_net import DeltaNetSpec


def delta_net_attention(spec: DeltaNetSpec, stock: ModuleSpec, config: Any, fused: bool) -> ModuleSpec:
    raise NotImplementedError  # DRAFT
