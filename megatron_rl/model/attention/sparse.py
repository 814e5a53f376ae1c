"""MLA over the keys that an indexer chooses."""

from typing import Any

from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_rl.bridges.specs.sparse import SparseSpec


def sparse_attention(spec: SparseSpec, stock: ModuleSpec, config: Any, fused: bool) -> ModuleSpec:
    raise NotImplementedError  # DRAFT
