"""Hugging Face checkpoints as Megatron models. Importing this package does not import Megatron. Provisional."""

from megatron_rl.bridges.checkpoint import download_model
from megatron_rl.bridges.family import Family, MoEFamily, Multipliers
from megatron_rl.bridges.form import Form
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.registry import read_family, register_family
from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.tokenizer import load_tokenizer

__all__ = [
    "Family",
    "Form",
    "LayerSpec",
    "MoEFamily",
    "Multipliers",
    "WeightRule",
    "download_model",
    "load_tokenizer",
    "read_family",
    "register_family",
]
