"""The modules of a Megatron model: attention, experts, LoRA, the head and router replay."""

import megatron_rl.compat.megatron  # noqa: F401  (the first import of Megatron must be the quiet one)
