"""A model's RoPE tables for a micro-batch."""

import torch
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.rope import rope_frequencies
from megatron_rl.kernels.exact import rope as exact_rope
from megatron_rl.kernels.layer_passes import Rope
from megatron_rl.kernels.norm_rope import rope_tables
from megatron_rl.kernels.sets import KernelSet


class Rotary:
    def __init__(self, family: Family, kernels: KernelSet, place: torch.device, dtype: torch.dtype) -> None:
        self._exact, self._dtype = kernels.exact, dtype
        frequencies, self._factor = rope_frequencies(family)
        if kernels.exact:
            frequencies = exact_rope.rope_frequencies(family.hf.rope_parameters, family.head_dim)
        self._frequencies = frequencies.to(place)

    def tables(self, positions: Tensor) -> dict[str | None, Rope]:
        """Return them by the layers' `rope_key`."""
        if self._exact:
            return {None: Rope(*self._exact.rope_tables(positions, self._frequencies))}
        return {None: rope_tables(positions, self._frequencies, self._factor, self._dtype)}
