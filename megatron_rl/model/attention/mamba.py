"""Mamba-2."""

from typing import Any

from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_rl.bridges.specs.mamba import MambaSpec


def mamba_attention(spec: MambaSpec, stock: ModuleSpec, config: Any, fused: bool) -> ModuleSpec:
    raise NotImplementedError  # DRAFT
