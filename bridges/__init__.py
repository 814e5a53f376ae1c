"""Hugging Face checkpoints as Megatron models. Importing this package does not import Megatron. Provisional."""

from megatron_rl.bridges.family import Family, MoEFamily, Multipliers
from megatron_rl.bridges.registry import read_family, register_family

__all__ = ["Family", "MoEFamily", "Multipliers", "read_family", "register_family"]
