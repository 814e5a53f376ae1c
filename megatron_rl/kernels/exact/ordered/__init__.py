"""The exact kernels of CUDA, in Triton. Their sums round in fp32, but always in the same order.

Triton compiles a variant of a kernel for each alignment of its pointers and strides, and each variant may spread a tile
over the threads in another way. The trainer and a server may even have different releases of Triton. So no bit may
depend on what the compiler chooses:

- Tiles follow from the dtype and the model's widths, and never from the number of rows or ranks.
- Floats are added only by `tl.dot`, by `+` and by `row_sums`. The order of `tl.sum` would follow the threads.
- No product and sum are fused, no operand is rounded to TF32, and quotients and roots round as IEEE says.

The exponential and the tensor cores are the hardware's own, so two generations of GPUs need not give the same bits.
"""

from megatron_rl.kernels.exact.grid import rope_tables
from megatron_rl.kernels.exact.interface import ExactKernels
from megatron_rl.kernels.exact.ordered.attention import attention
from megatron_rl.kernels.exact.ordered.elementwise import norm, rotate, sum_rows, swiglu
from megatron_rl.kernels.exact.ordered.products import grouped_linear, linear
from megatron_rl.kernels.exact.ordered.softmax import log_norm, softmax

_LONGEST = 1 << 24  # RoPE's angles start from positions in fp32

# The CPU's tables for RoPE take one IEEE operation at a time, on any device.
ORDERED_KERNELS = ExactKernels(
    linear, grouped_linear, norm, rope_tables, rotate, swiglu, softmax, sum_rows, attention, log_norm, _LONGEST
)
