"""The short causal convolution of a recurrent layer, with its SiLU, over the prefix tree. It keeps only its input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.copies import make_copies
from megatron_rl.kernels.layer_passes import LayerPasses
from megatron_rl.kernels.lineage import Lineage


def _earlier(rows: Tensor, reach: Tensor, distance: int) -> Tensor:
    """For each row, the one `distance` before it in fp32, or zeros if that is out of its reach."""
    return rows.roll(distance, 0).float().masked_fill_(reach[:, None] < distance, 0)


def _sums(rows: Tensor, weight: Tensor, bias: Tensor | None, reach: Tensor) -> Tensor:
    sums = rows.float() * weight[:, -1].float()
    for distance in range(1, weight.shape[1]):
        sums.addcmul_(_earlier(rows, reach, distance), weight[:, -1 - distance].float())
    return sums if bias is None else sums.add_(bias)


def convolve(rows: Tensor, weight: Tensor, bias: Tensor | None, reach: Tensor) -> Tensor:
    """Return the SiLU of `[rows, channels]` convolved with `[channels, taps]`. The last tap is for the row itself."""
    return F.silu(_sums(rows, weight, bias, reach)).to(rows.dtype)


def convolve_gradient(
    grad: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, reach: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient of the rows, and in fp32 those of the weight and of the bias."""
    slopes = torch.ops.aten.silu_backward(grad.float(), _sums(rows, weight, bias, reach))
    rows_grad, taps = torch.zeros_like(slopes), []
    for distance in reversed(range(weight.shape[1])):
        reaching = slopes.masked_fill(reach[:, None] < distance, 0)
        rows_grad.addcmul_(reaching.roll(-distance, 0), weight[:, -1 - distance].float())
        taps.append(reaching.mul_(rows.roll(distance, 0)).sum(0))
    return rows_grad.to(rows.dtype), torch.stack(taps, 1), slopes.sum(0)


class ConvolutionPasses(NamedTuple):
    convolve: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
    convolve_gradient: Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor, Tensor]]


TORCH_CONVOLUTION = ConvolutionPasses(convolve, convolve_gradient)


def tree_convolution(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lineage: Lineage,
    convolution: ConvolutionPasses,
    passes: LayerPasses,
) -> Tensor:
    """Convolve `[tokens, channels]` in rank order with `[channels, taps]`, and return the SiLU in level order."""
    windows = lineage.windows(weight.shape[1])
    rows = make_copies(inputs, windows.rows, passes)
    outputs = _Convolve.apply(rows, weight.contiguous(), bias, windows.reach, convolution)
    return outputs if windows.own is None else _Keep.apply(outputs, windows.own)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, reach: Tensor, passes: ConvolutionPasses
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, bias, reach)
        ctx.passes = passes
        return passes.convolve(rows, weight, bias, reach)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, reach = ctx.saved_tensors
        rows_grad, weight_grad, bias_grad = ctx.passes.convolve_gradient(grad.contiguous(), rows, weight, bias, reach)
        return rows_grad, weight_grad, None if bias is None else bias_grad, None, None


class _Keep(torch.autograd.Function):
    """`rows[kept]` for distinct places, whose gradient needs no sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, kept: Tensor) -> Tensor:
        ctx.kept, ctx.shape = kept, rows.shape
        return rows.index_select(0, kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape).index_copy_(0, ctx.kept, grad), None
