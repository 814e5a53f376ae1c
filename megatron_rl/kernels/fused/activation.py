"""An MLP's activation, with the router's weights. Without an `Activation` it is plain SwiGLU.

In the backward pass a program takes whole rows, to sum each weight's gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.kernels.layer_passes import Activation

_TILE, _MOST_COLUMNS = 2048, 256  # experts are often no wider than a few times that


@triton.jit
def _load_parts(
    starts: tl.tensor, real: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gate and the up projection in fp32, from column `first` on, for the rows that begin at `starts`."""
    if KIND == "clamped":  # loading each on its own would go entry by entry
        column = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
        pairs = tl.load(starts + column, real & (column < 2 * WIDTH), 0)
        gate, up = tl.split(tl.reshape(pairs, (starts.shape[0], COLUMNS, 2)))
    else:
        column = first + tl.arange(0, COLUMNS)[None, :]
        gate = tl.load(starts + column, real & (column < WIDTH), 0)
        up = gate if KIND == "relu2" else tl.load(starts + WIDTH + column, real & (column < WIDTH), 0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _with_slopes(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the activation, and its derivatives by the gate and by the up projection.

    It bounds with `where`, since `minimum` and `maximum` would turn a NaN into a number.
    """
    if KIND == "swiglu":
        opening = 1 / (1 + tl.exp(-gate))
        hidden, by_gate, by_up = gate * opening * up, opening * (1 + gate * (1 - opening)) * up, gate * opening
    elif KIND == "relu2":
        positive = tl.where(gate < 0, 0.0, gate)
        hidden, by_gate, by_up = positive * positive, 2 * positive, positive
    elif KIND == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2 z). The factor is 2 sqrt(2 / pi).
        cubic = 0.044715 * gate * gate
        opening = 1 / (1 + tl.exp(-1.5957691216057308 * gate * (1 + cubic)))
        slope = opening * (1 + gate * (1 - opening) * 1.5957691216057308 * (1 + 3 * cubic))
        hidden, by_gate, by_up = gate * opening * up, slope * up, gate * opening
    else:
        low = tl.where(gate > LIMIT, LIMIT, gate)
        factor = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        opening = 1 / (1 + tl.exp(-ALPHA * low))
        hidden = low * opening * factor
        by_gate = tl.where(gate > LIMIT, 0.0, opening * (1 + ALPHA * low * (1 - opening)) * factor)
        by_up = tl.where(tl.abs(up) > LIMIT, 0.0, low * opening)
    return hidden, by_gate, by_up


@triton.jit(do_not_specialize=["rows"])
def _activate(
    source: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    rows: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(1) * COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    gate, up = _load_parts(source + row * INPUTS, row < rows, first, WIDTH, COLUMNS, KIND)
    hidden, _, _ = _with_slopes(gate, up, KIND, LIMIT, ALPHA)
    if weights is not None:
        hidden *= tl.load(weights + row, row < rows, 0)
    tl.store(output + row * WIDTH + column, hidden, (row < rows) & (column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _activate_gradient(
    grad: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    weights_grad: tl.tensor,
    rows: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if weights is not None:
        factor, sums = tl.load(weights + row, row < rows, 0), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        starts, inside = source + row * INPUTS, (row < rows) & (column < WIDTH)
        gate, up = _load_parts(starts, row < rows, start, WIDTH, COLUMNS, KIND)
        hidden, by_gate, by_up = _with_slopes(gate, up, KIND, LIMIT, ALPHA)
        slopes = tl.load(grad + row * WIDTH + column, inside, 0).to(tl.float32)
        if weights is not None:
            sums += slopes * hidden
            slopes *= factor
        if KIND == "clamped":
            paired = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
            tl.store(starts + paired, tl.interleave(slopes * by_gate, slopes * by_up), (row < rows) & (paired < INPUTS))
        else:
            tl.store(starts + column, slopes * by_gate, inside)
            if KIND != "relu2":
                tl.store(starts + WIDTH + column, slopes * by_up, inside)
    if weights is not None:
        tl.store(weights_grad + row, tl.sum(sums, 1)[:, None], row < rows)


def _constants(source: Tensor, activation: Activation | None) -> dict[str, Any]:
    assert source.is_contiguous()
    kind, limit, alpha = activation or ("swiglu", 0.0, 1.0)
    width = source.shape[1] // (1 if kind == "relu2" else 2)
    columns = min(_MOST_COLUMNS, triton.next_power_of_2(width))
    sizes = {"INPUTS": source.shape[1], "WIDTH": width, "ROWS": _TILE // columns, "COLUMNS": columns}
    return sizes | {"KIND": kind, "LIMIT": float(limit), "ALPHA": float(alpha)}


def activate(source: Tensor, weights: Tensor | None, activation: Activation | None = None) -> Tensor:
    constants = _constants(source, activation)
    output = source.new_empty((len(source), constants["WIDTH"]))
    grid = triton.cdiv(len(source), constants["ROWS"]), triton.cdiv(constants["WIDTH"], constants["COLUMNS"])
    _activate[grid](source, weights, output, len(source), **constants)
    return output


def activate_gradient(
    grad: Tensor, source: Tensor, weights: Tensor | None, activation: Activation | None = None
) -> Tensor | None:
    constants, weights_grad = _constants(source, activation), None if weights is None else torch.empty_like(weights)
    grid = (triton.cdiv(len(source), constants["ROWS"]),)
    _activate_gradient[grid](grad, source, weights, weights_grad, len(source), **constants)
    return weights_grad
