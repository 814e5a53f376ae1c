"""The layers' passes over their activations, in plain torch. The Triton kernels in `fused/` compute the same on CUDA.

None of them is differentiable. The autograd functions that call them are the same on every device.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """RMS normalization over the last axis."""

    weight: Tensor
    eps: float


class Rope(NamedTuple):
    """Tables of `[tokens, n]`, which rotate the pairs `(i, i + n)` of the last axis. Entries from `2 n` on stay."""

    cos: Tensor
    sin: Tensor


class Copies(NamedTuple):
    """An index of copied rows, in both directions.

    Attributes:
        sources: The row that each copy is of.
        order: The copies, sorted by that row.
        edges: Where each row's copies start in `order`, and then the number of copies.
    """

    sources: Tensor
    order: Tensor
    edges: Tensor


class Activation(NamedTuple):
    """An MLP's activation other than plain SwiGLU.

    Attributes:
        kind: `gelu_tanh` is `gelu(gate) * up`, for the two halves of a row. `relu2` is the square of ReLU, without a
            gate. `clamped` is `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most `limit` and `up` within
            `limit` of zero. Its `gate` and `up` take turns in a row, as in gpt-oss's checkpoints.
    """

    kind: Literal["gelu_tanh", "relu2", "clamped"]
    limit: float = 0.0
    alpha: float = 1.0


def _inverse_rms(values: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1, keepdim=True).square_().div_(values.shape[-1]).add_(eps).rsqrt_()


def _rotated(values: Tensor, rope: Rope, sign: int) -> Tensor:
    output, (cos, sin) = values.new_empty(values.shape), (table[:, None, None] for table in rope)
    sizes = [cos.shape[-1], cos.shape[-1], values.shape[-1] - 2 * cos.shape[-1]]
    (first, second, rest), (out_first, out_second, out_rest) = values.split(sizes, -1), output.split(sizes, -1)
    out_rest.copy_(rest)
    torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=out_second).addcmul_(first, sin, value=sign)
    return output


def norm_rope(source: Tensor, norm: Norm | None, rope: Rope | None) -> Tensor:
    """Normalize and then rotate `[tokens, groups, heads, width]`, or do only one of the two. Round once."""
    values = source.float()
    if norm:
        values = (values * _inverse_rms(values, norm.eps)).mul_(norm.weight)
    return (_rotated(values, rope, 1) if rope else values).to(source.dtype).contiguous()


def norm_rope_gradient(
    grad: Tensor, source: Tensor | None, norm: Norm | None, rope: Rope | None, target: Tensor
) -> Tensor | None:
    """Write the source's gradient to `target`, and return the fp32 gradient of the norm's weight.

    Only a norm needs the source. It then lies in memory as `target` does.
    """
    grad = _rotated(grad.float(), rope, -1) if rope else grad.float()
    if norm is None or source is None:
        target.copy_(grad)
        return None
    values, weight = source.float().contiguous(), norm.weight.float()
    scale = _inverse_rms(values, norm.eps)
    # This is layer norm's fused backward pass around a mean of zero, less its term for the mean.
    source_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
        grad, values, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
    )
    torch.add(source_grad, (grad @ weight)[..., None].mul_(scale).div_(len(weight)), out=target)
    return weight_grad


def swiglu(both: Tensor, weights: Tensor | None) -> Tensor:
    """Return `silu(gate) * up` for the two halves of `[rows, 2 * width]`, times any fp32 weight of each row."""
    gate, up = both.chunk(2, -1)
    hidden = F.silu(gate).mul_(up)
    return hidden if weights is None else hidden.mul_(weights[:, None])


def swiglu_gradient(grad: Tensor, both: Tensor, weights: Tensor | None) -> Tensor | None:
    """Overwrite `both` with its gradient, and return that of the weights."""
    (gate, up), weights_grad = both.chunk(2, -1), None
    if weights is not None:
        weights_grad = torch.linalg.vecdot(swiglu(both, None).float(), grad.float())
        grad = (grad * weights[:, None]).to(grad.dtype)
    activation_grad = grad * up
    torch.ops.aten.silu(gate, out=up).mul_(grad)
    torch.ops.aten.silu_backward(activation_grad, gate, grad_input=gate)
    return weights_grad


def activate(source: Tensor, weights: Tensor | None, activation: Activation) -> Tensor:
    """Return the activation of `[rows, inputs]`, times any fp32 weight of each row. Round once."""
    hidden = _with_slopes(source, activation)[0]
    return (hidden if weights is None else hidden * weights[:, None]).to(source.dtype)


def activate_gradient(grad: Tensor, source: Tensor, weights: Tensor | None, activation: Activation) -> Tensor | None:
    """Overwrite `source` with its gradient, and return that of the weights."""
    hidden, *slopes = _with_slopes(source, activation)
    weighted = grad.float() if weights is None else grad * weights[:, None]
    for part, slope in zip(_parts(source, activation), slopes, strict=True):
        part.copy_(slope * weighted)
    return None if weights is None else torch.linalg.vecdot(hidden, grad.float())


def _parts(source: Tensor, activation: Activation) -> tuple[Tensor, ...]:
    if activation.kind == "clamped":
        return source[:, 0::2], source[:, 1::2]
    return (source,) if activation.kind == "relu2" else source.chunk(2, -1)


def _with_slopes(source: Tensor, activation: Activation) -> tuple[Tensor, ...]:
    """Return the activation in fp32, and then its derivative by each part of the source."""
    kind, limit, alpha = activation
    if kind == "relu2":
        positive = source.float().relu()
        return positive.square(), 2 * positive
    gate, up = _parts(source.float(), activation)
    if kind == "gelu_tanh":
        opened = F.gelu(gate, approximate="tanh")
        return opened * up, torch.ops.aten.gelu_backward(up, gate, approximate="tanh"), opened
    low, factor = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    opening = torch.sigmoid(alpha * low)
    slope = opening * (1 + alpha * low * (1 - opening))
    return low * opening * factor, slope * factor * (gate <= limit), low * opening * (up.abs() <= limit)


def sum_copies(values: Tensor, copies: Copies, total: Tensor | None) -> Tensor:
    """From `[copies, width]`, return the sum of each row's copies, or add it to the fp32 `total` and return that.

    They are added in fp32 and in a fixed order.
    """
    if total is not None:
        return total.add_(sum_copies(values.float(), copies, None))
    if not len(values):
        return values.new_zeros((len(copies.edges) - 1, values.shape[1]))
    return F.embedding_bag(copies.order, values.detach(), copies.edges[:-1], mode="sum")


def add_expert_gradients(total: Tensor, grad: Tensor, tokens: Tensor, ends: Tensor) -> None:
    """Add `grad.T @ tokens`, over rows `ends[e - 1]` to `ends[e]`, to the fp32 `total[e]`."""
    total += F.grouped_mm(grad.T, tokens, offs=ends)


class LayerPasses(NamedTuple):
    norm_rope: Callable[[Tensor, Norm | None, Rope | None], Tensor]
    norm_rope_gradient: Callable[[Tensor, Tensor | None, Norm | None, Rope | None, Tensor], Tensor | None]
    swiglu: Callable[[Tensor, Tensor | None], Tensor]
    swiglu_gradient: Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
    activate: Callable[[Tensor, Tensor | None, Activation], Tensor]
    activate_gradient: Callable[[Tensor, Tensor, Tensor | None, Activation], Tensor | None]
    sum_copies: Callable[[Tensor, Copies, Tensor | None], Tensor]
    add_expert_gradients: Callable[[Tensor, Tensor, Tensor, Tensor], None]


TORCH_LAYER_PASSES = LayerPasses(
    norm_rope,
    norm_rope_gradient,
    swiglu,
    swiglu_gradient,
    activate,
    activate_gradient,
    sum_copies,
    add_expert_gradients,
)
