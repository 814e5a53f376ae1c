"""Mamba-2."""

from megatron_rl.bridges.specs.base import AttentionSpec


class MambaSpec(AttentionSpec): ...  # DRAFT
