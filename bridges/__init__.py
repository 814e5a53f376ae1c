"""Hugging Face checkpoints as Megatron models. Importing this package does not import Megatron. Provisional."""

from megatron_rl.bridges.family import Family, MoEFamily, Multipliers
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.registry import register_family
from megatron_rl.bridges.rules import WeightRule

__all__ = ["Family", "LayerSpec", "MoEFamily", "Multipliers", "WeightRule", "register_family"]
