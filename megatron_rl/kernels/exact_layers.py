"""The exact kernels as parts of a model that trains. The forward passes are exact, and the backward passes ordinary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.exact.experts import expert_factors
from megatron_rl.kernels.exact.interface import ExactKernels, Split
from megatron_rl.kernels.layer_passes import Copies, LayerPasses, Norm, Rope


def exact_passes(exact: ExactKernels, ordinary: LayerPasses) -> LayerPasses:
    """Replace the passes that a forward pass runs. `sum_copies` then takes only equally many copies of each row."""

    def norm_rope(source: Tensor, norm: Norm | None, rope: Rope | None) -> Tensor:
        values = exact.norm(source, *norm) if norm else source
        return exact.rotate(values.flatten(1, 2), *rope).view(source.shape) if rope else values

    def sum_copies(values: Tensor, copies: Copies, total: Tensor | None) -> Tensor:
        assert total is None
        return exact.sum_rows(values, copies.order.view(len(copies.edges) - 1, -1))

    return ordinary._replace(norm_rope=norm_rope, swiglu=exact.swiglu, sum_copies=sum_copies)


def with_exact_value(ordinary: Tensor, value: Tensor) -> Tensor:
    """Return `value`, with the gradient of `ordinary`. That must be finite, and the same but for rounding."""
    return value + (ordinary - ordinary.detach())


def router_factors(exact: ExactKernels, scores: Tensor, chosen: Tensor, normalize: bool) -> Tensor:
    """`expert_factors`, with a gradient for the scores."""
    ordinary = scores.gather(1, chosen).softmax(1) if normalize else scores.softmax(1).gather(1, chosen)
    return with_exact_value(ordinary, expert_factors(exact, scores.detach(), chosen, normalize))


def exact_grouped_linear(
    exact: ExactKernels,
    tokens: Tensor,
    weights: Tensor,
    ends: Tensor,
    split: Split | None,
    passes: LayerPasses,
    total: Tensor | None = None,
) -> Tensor:
    """With `total`, the backward pass adds the weights' gradient to that fp32 sum, and not to autograd's."""
    if not len(tokens):  # spare the kernels an empty operand, and keep both in the graph
        return F.linear(tokens, weights[0])
    return _Grouped.apply(tokens.contiguous(), weights, ends, exact, split, passes, total)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weights: Tensor, ends: Tensor, exact: Any, split: Any, passes: Any, total: Any
    ) -> Tensor:
        ctx.save_for_backward(tokens, weights, ends)
        ctx.passes, ctx.total = passes, total
        return exact.grouped_linear(tokens, weights, ends, split=split)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weights, ends), grad, weights_grad = ctx.saved_tensors, grad.contiguous(), None
        if ctx.needs_input_grad[1]:
            weights_grad = torch.zeros_like(weights, dtype=torch.float32) if ctx.total is None else None
            ctx.passes.add_expert_gradients(weights_grad if ctx.total is None else ctx.total, grad, tokens, ends)
        return F.grouped_mm(grad, weights, offs=ends), weights_grad, None, None, None, None, None
