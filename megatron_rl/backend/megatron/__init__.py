"""The backend on Megatron-Core's DDP, distributed optimizer and pipeline schedule."""

import megatron_rl.compat.megatron  # noqa: F401  (the first import of Megatron must be the quiet one)
