"""Matrix products, for the insides of autograd functions.

torch gives a CPU's fp32 products to MKL, which uses AVX-512 only on Intel's. On AMD's, large ones go to torch's own
oneDNN instead. The choice follows from the CPU and the shapes, never from a timing, so a run can be repeated.
"""

import itertools

import torch
from torch import Tensor

ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
LEAST_WORK = 1 << 22  # multiplications. Fewer do not repay the kernel that oneDNN compiles for each new shape.
BLOCK = 1024  # oneDNN cannot write in place, so `add_product` goes by blocks of this many rows and columns


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (ONEDNN and left.is_cpu and torch.backends.mkldnn.enabled) or torch.is_autocast_enabled("cpu"):
        return False
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):  # its operator has no derivative
        return False
    return left.dtype == right.dtype == torch.float32 and left.numel() * right.shape[1] >= LEAST_WORK


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, for `[..., k]` and `[k, n]`. Of a transposed matrix, the result may be transposed too."""
    if not _suits_onednn(left, right):
        return torch.matmul(left, right)
    # oneDNN reads its right operand either way round, but needs a transposed copy of the left. Copy the smaller.
    if left.ndim == 2 and left.stride(1) != 1 and right.numel() < left.numel():
        return product(right.T, left.T).T
    weight = (right if right.T.is_contiguous() else right.contiguous()).T
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")


def add_product(total: Tensor, left: Tensor, right: Tensor, *, keep: bool = True, factor: float = 1) -> Tensor:
    """Add `factor * left @ right` to the fp32 `total`. Without `keep`, overwrite it unread."""
    if left.is_cpu:
        left, right = left.float(), right.float()
    if left.dtype != torch.float32:  # only CUDA has a product of bf16 operands that does not round its result
        return torch.addmm(total, left, right, out_dtype=torch.float32, beta=int(keep), alpha=factor, out=total)
    if not _suits_onednn(left, right):
        return total.addmm_(left, right, beta=int(keep), alpha=factor)
    blocks = ([slice(at, at + BLOCK) for at in range(0, size, BLOCK)] for size in (*total.shape, len(right)))
    for rows, columns, inner in itertools.product(*blocks):
        part = product(left[rows, inner], right[inner, columns])
        if keep or inner.start:
            total[rows, columns].add_(part, alpha=factor)
        else:
            torch.mul(part, factor, out=total[rows, columns])
    return total
