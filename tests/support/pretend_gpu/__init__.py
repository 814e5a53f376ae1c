"""A pretend GPU, on which the CUDA branches of this library and of stock Megatron-Core run with real numbers.

Every tensor is a CPU tensor. A mark on its storage says that it is on the GPU, and Python is then told `cuda:0`.
What a GPU would refuse raises `GpuError`, and each point at which the host would wait is counted.
"""

from tests.support.pretend_gpu.gpu import PretendGpu
from tests.support.pretend_gpu.memory import GpuError, on_gpu

__all__ = ["GpuError", "PretendGpu", "on_gpu"]
