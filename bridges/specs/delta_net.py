"""Gated DeltaNet."""

from megatron_rl.bridges.specs.base import AttentionSpec


class DeltaNetSpec(AttentionSpec): ...  # DRAFT
