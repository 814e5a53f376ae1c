"""Hugging Face checkpoints as Megatron models. Importing this package does not import Megatron. Provisional."""

from megatron_rl.bridges.family import Family, MoEFamily, Multipliers
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.registry import read_family, register_family
from megatron_rl.bridges.rules import WeightRule

__all__ = ["Family", "LayerSpec", "MoEFamily", "Multipliers", "WeightRule", "read_family", "register_family"]
