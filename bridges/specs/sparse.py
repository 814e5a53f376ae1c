"""MLA over the keys that an indexer chooses."""

from megatron_rl.bridges.specs.base import AttentionSpec


class SparseSpec(AttentionSpec): ...  # DRAFT
