"""Have transformers' experts (5.19 to 5.27) multiply with the kernel set's grouped product.

They call torch's as it is, which on Blackwell gives an expert without tokens stale memory as its gradient.
"""

from contextlib import AbstractContextManager

from torch import Tensor
from transformers.integrations import moe

from megatron_rl.kernels.sets import KernelSet
from megatron_rl.patching import patched


def mended_experts(kernels: KernelSet) -> AbstractContextManager[None]:
    """Keep it in place for the backward pass too, where a layer may run again."""

    def product(tokens: Tensor, matrices: Tensor, offs: Tensor) -> Tensor:
        return kernels.grouped_linear(tokens.to(matrices.dtype), matrices.mT, offs)

    return patched(moe, _grouped_mm=product)
