"""A model's RoPE tables for a micro-batch."""

import torch
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.rope import rope_frequencies, rope_parameters
from megatron_rl.kernels.exact import rope as exact_rope
from megatron_rl.kernels.layer_passes import Rope
from megatron_rl.kernels.norm_rope import rope_tables
from megatron_rl.kernels.sets import KernelSet


class Rotary:
    def __init__(self, family: Family, kernels: KernelSet, place: torch.device, dtype: torch.dtype) -> None:
        self._exact, self._dtype = kernels.exact, dtype
        self._ropes: dict[str | None, tuple[Tensor, float]] = {}
        for key, parameters in rope_parameters(family).items():
            frequencies, factor = rope_frequencies(family, key)
            if kernels.exact:
                frequencies = exact_rope.rope_frequencies(parameters, family.head_dim)
            self._ropes[key] = frequencies.to(place), factor

    def tables(self, positions: Tensor) -> dict[str | None, Rope]:
        """Return them by the layers' `rope_key`."""
        if self._exact:
            return {None: Rope(*self._exact.rope_tables(positions, self._ropes[None][0]))}
        return {key: rope_tables(positions, *rope, self._dtype) for key, rope in self._ropes.items()}
