"""The exact kernels of each kind of device. Two kinds of device do not give the same bits."""

import torch

from megatron_rl.kernels.exact.grid import GRID_KERNELS
from megatron_rl.kernels.exact.interface import ExactKernels


def choose_exact_kernels(place: torch.device) -> ExactKernels:
    if place.type == "cpu":
        return GRID_KERNELS
    # torch brings Triton only where it is built for CUDA.
    from megatron_rl.kernels.exact.ordered import ORDERED_KERNELS

    return ORDERED_KERNELS
