"""Mamba-2's recurrence."""

from typing import Any

StateSpaceKernels = Any  # DRAFT
TORCH_STATE_SPACE = None


def cuda_state_space() -> StateSpaceKernels:
    return None
