"""One matrix product for all of a rank's experts.

On CUDA that is one kernel, with no host sync, in bf16 on compute capability 9 or 10. Otherwise torch reads `ends` on
the host and loops over the experts.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.layer_passes import LayerPasses


def grouped_linear(tokens: Tensor, weights: Tensor, ends: Tensor, *, clear_idle: bool = False) -> Tensor:
    """Multiply rows `ends[e - 1]` to `ends[e]` of `tokens` by `weights[e].T`. `ends` is int32, on their device.

    Args:
        clear_idle: Write zeros over the gradient of an expert without tokens.
    """
    if not len(tokens):  # spare the kernel an empty operand, and keep both in the graph
        return F.linear(tokens, weights[0])
    outputs, multiple = weights.shape[1], 16 // weights.itemsize
    extra_outputs, extra_inputs = -outputs % multiple, -weights.shape[2] % multiple
    # torch's kernel needs rows of whole 16-byte words, which a LoRA rank may not fill.
    if extra_outputs or extra_inputs:
        tokens, weights = F.pad(tokens, (0, extra_inputs)), F.pad(weights, (0, extra_inputs, 0, extra_outputs))
    weights = weights.transpose(1, 2)
    if clear_idle and weights.requires_grad and torch.is_grad_enabled():
        busy = ends.diff(prepend=ends.new_zeros(1)) > 0
        weights.register_hook(lambda grad: grad.where(busy[:, None, None], 0))
    product = F.grouped_mm(tokens, weights, offs=ends)
    return product[:, :outputs] if extra_outputs else product


def accumulating_grouped_linear(
    tokens: Tensor, weights: Tensor, ends: Tensor, total: Tensor, product: Callable[..., Tensor], passes: LayerPasses
) -> Tensor:
    """A `grouped_linear`, whose backward pass adds the weights' gradient to the fp32 `total`, and not to autograd's."""
    if not len(tokens) or any(size * weights.itemsize % 16 for size in weights.shape[1:]):
        return product(tokens, weights, ends)  # its gradient takes the usual way there
    return GroupedProduct.apply(tokens.contiguous(), weights, ends, total, product, passes)


class GroupedProduct(torch.autograd.Function):
    """Runs any `product` forward. The weights' gradient is summed in fp32: in `total`, or without one for autograd."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weights: Tensor, ends: Tensor, total: Tensor | None, product: Any, passes: Any
    ) -> Tensor:
        ctx.save_for_backward(tokens, weights, ends)
        ctx.total, ctx.passes = total, passes
        return product(tokens, weights, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weights, ends), grad, weights_grad = ctx.saved_tensors, grad.contiguous(), None
        if ctx.needs_input_grad[1]:
            weights_grad = torch.zeros_like(weights, dtype=torch.float32) if ctx.total is None else None
            ctx.passes.add_expert_gradients(weights_grad if ctx.total is None else ctx.total, grad, tokens, ends)
        return F.grouped_mm(grad, weights, offs=ends), weights_grad, None, None, None, None
