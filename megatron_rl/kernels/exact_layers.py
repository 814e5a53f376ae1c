"""The exact kernels as parts of a model that trains. The forward passes are exact, and the backward passes ordinary."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.exact.experts import expert_factors
from megatron_rl.kernels.exact.interface import ExactKernels, Split
from megatron_rl.kernels.grouped import GroupedProduct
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
    return GroupedProduct.apply(
        tokens.contiguous(), weights, ends, total, partial(exact.grouped_linear, split=split), passes
    )
