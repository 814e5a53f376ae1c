"""Attention over the keys that an indexer chooses."""

from typing import Any

SparseKernels = Any  # DRAFT
TORCH_SPARSE = None


def cuda_sparse() -> SparseKernels:
    return None
