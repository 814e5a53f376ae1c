"""The passes of `sparse_attention.py` in Triton. They are compiled once for a model's widths.

For attention, a program takes one query and some of its heads. The heads share their keys, so they are the rows of its
matrix products. The backward pass adds up the keys' gradients atomically in fp32, in an order that varies between runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOWEST = tl.constexpr(-(2**63))


def _padded(size: int) -> int:
    """A tile's sides are powers of two, and a matrix product needs 16."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _load(starts: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Read a row from each of `starts`, with zeros around them."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + column, inside[:, None] & (column < WIDTH), 0)


@triton.jit
def _store(starts: tl.tensor, inside: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts[:, None] + column, tile, inside[:, None] & (column < WIDTH))


@triton.jit
def _add(starts: tl.tensor, inside: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    tl.atomic_add(starts[:, None] + column, tile, inside[:, None] & (column < WIDTH), sem="relaxed")


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee")  # fp32 operands would otherwise be cut to TF32


@triton.jit(do_not_specialize=["queries", "keys"], do_not_specialize_on_alignment=["weights"])
def _priorities(
    query: tl.tensor,
    weights: tl.tensor,
    key: tl.tensor,
    output: tl.tensor,
    queries: int,
    keys: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Every score is the same sequence of operations, wherever in a tile it lies."""
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    key_tile = tl.trans(_load(key + column * WIDTH, column < keys, WIDTH, PADDED))
    scores = tl.zeros((ROWS, COLUMNS), tl.float32)
    for head in range(HEADS):
        products = _product(_load(query + (row * HEADS + head) * WIDTH, row < queries, WIDTH, PADDED), key_tile)
        scores += tl.maximum(products, 0) * tl.load(weights + row * HEADS + head, row < queries, 0)[:, None]
    bits = scores.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)
    row, column = row[:, None], column[None, :]
    result = tl.where(column > row + (keys - queries), _LOWEST, (ordered << 32) - column)
    tl.store(output + row * keys + column, result, (row < queries) & (column < keys))


@triton.jit
def _count_chosen(own: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    slot = tl.arange(0, PADDED)
    return tl.sum((tl.load(own + slot, slot < COUNT, -1) >= 0).to(tl.int32))


@triton.jit(do_not_specialize=["queries"])
def _attend(
    query: tl.tensor,
    rotated: tl.tensor,
    key: tl.tensor,
    chosen: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    queries: int,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COUNT: tl.constexpr,
    COUNT_PADDED: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_PADDED: tl.constexpr,
    ROTATED: tl.constexpr,
    ROTATED_PADDED: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row, is_head, own = head.to(tl.int64) * queries + token, head < HEADS, chosen + token * COUNT
    query_tile = _load(query + row * LATENT, is_head, LATENT, LATENT_PADDED)
    rotated_tile = _load(rotated + row * ROTATED, is_head, ROTATED, ROTATED_PADDED)
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, LATENT_PADDED), tl.float32)
    for start in range(0, _count_chosen(own, COUNT, COUNT_PADDED), KEYS):
        slot = start + tl.arange(0, KEYS)
        place = tl.load(own + slot, slot < COUNT, -1).to(tl.int64)
        at, is_key = place * (LATENT + ROTATED), place >= 0
        latents = _load(key + at, is_key, LATENT, LATENT_PADDED)
        key_rotated = _load(key + at + LATENT, is_key, ROTATED, ROTATED_PADDED)
        logits = _product(query_tile, tl.trans(latents), _product(rotated_tile, tl.trans(key_rotated))) * scale
        logits = tl.where(is_key[None, :], logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        shares, fade = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
        sums = _product(shares.to(latents.dtype), latents, sums * fade[:, None])
        peak, total = higher, total * fade + tl.sum(shares, 1)
    _store(output + row * LATENT, is_head, sums / total[:, None], LATENT)
    tl.store(log_sums + row, peak + tl.log(total), is_head)


@triton.jit(do_not_specialize=["queries"])
def _attend_gradient(
    grad: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    rotated: tl.tensor,
    key: tl.tensor,
    chosen: tl.tensor,
    query_grad: tl.tensor,
    rotated_grad: tl.tensor,
    key_grad: tl.tensor,
    scale: float,
    queries: int,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COUNT: tl.constexpr,
    COUNT_PADDED: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_PADDED: tl.constexpr,
    ROTATED: tl.constexpr,
    ROTATED_PADDED: tl.constexpr,
) -> None:
    """A row that is no head has zeros for its query and its gradient, and so adds nothing to the keys' gradients."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row, is_head, own = head.to(tl.int64) * queries + token, head < HEADS, chosen + token * COUNT
    query_tile = _load(query + row * LATENT, is_head, LATENT, LATENT_PADDED)
    rotated_tile = _load(rotated + row * ROTATED, is_head, ROTATED, ROTATED_PADDED)
    slopes = _load(grad + row * LATENT, is_head, LATENT, LATENT_PADDED)
    mean = tl.sum(
        slopes.to(tl.float32) * _load(output + row * LATENT, is_head, LATENT, LATENT_PADDED).to(tl.float32), 1
    )
    log_sum = tl.load(log_sums + row, is_head, 0)
    query_sums, rotated_sums = tl.zeros((ROWS, LATENT_PADDED), tl.float32), tl.zeros((ROWS, ROTATED_PADDED), tl.float32)
    for start in range(0, _count_chosen(own, COUNT, COUNT_PADDED), KEYS):
        slot = start + tl.arange(0, KEYS)
        place = tl.load(own + slot, slot < COUNT, -1).to(tl.int64)
        at, is_key = place * (LATENT + ROTATED), place >= 0
        latents = _load(key + at, is_key, LATENT, LATENT_PADDED)
        key_rotated = _load(key + at + LATENT, is_key, ROTATED, ROTATED_PADDED)
        logits = _product(query_tile, tl.trans(latents), _product(rotated_tile, tl.trans(key_rotated))) * scale
        shares = tl.exp(tl.where(is_key[None, :], logits - log_sum[:, None], float("-inf")))
        logits_grad = (shares * (_product(slopes, tl.trans(latents)) - mean[:, None]) * scale).to(latents.dtype)
        query_sums = _product(logits_grad, latents, query_sums)
        rotated_sums = _product(logits_grad, key_rotated, rotated_sums)
        as_values = _product(tl.trans(shares.to(latents.dtype)), slopes)
        _add(key_grad + at, is_key, _product(tl.trans(logits_grad), query_tile, as_values), LATENT)
        _add(key_grad + at + LATENT, is_key, _product(tl.trans(logits_grad), rotated_tile), ROTATED)
    _store(query_grad + row * LATENT, is_head, query_sums, LATENT)
    _store(rotated_grad + row * ROTATED, is_head, rotated_sums, ROTATED)


def priorities(query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
    assert all(tensor.is_contiguous() for tensor in (query, weights, key))
    (queries, heads, width), keys = query.shape, len(key)
    output = query.new_empty((queries, keys), dtype=torch.int64)
    rows, columns = (32, 64) if query.dtype == torch.float32 else (64, 128)
    grid = triton.cdiv(keys, columns), triton.cdiv(queries, rows)
    _priorities[grid](
        query, weights, key, output, queries, keys, heads, width, _padded(width), rows, columns, num_warps=8
    )
    return output


def _launch(kernel: triton.JITFunction, tensors: tuple[Tensor, ...], like: tuple[Tensor, ...], scale: float) -> None:
    """`like` has the query's two parts and the chosen keys."""
    assert all(tensor.is_contiguous() for tensor in tensors)
    heads, queries, _ = like[0].shape
    widths = dict(zip(("LATENT", "ROTATED", "COUNT"), (tensor.shape[-1] for tensor in like), strict=True))
    widths |= {f"{name}_PADDED": _padded(width) for name, width in widths.items()}
    # With a latent of 512, larger tiles fit neither the registers nor an A100's shared memory.
    keys = 16 if like[0].dtype == torch.float32 else 32
    rows = min(keys, _padded(heads))
    grid = queries, triton.cdiv(heads, rows)
    kernel[grid](*tensors, scale, queries, HEADS=heads, ROWS=rows, KEYS=keys, **widths, num_warps=8, num_stages=2)


def attend(query: Tensor, rotated: Tensor, key: Tensor, chosen: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    output, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
    _launch(_attend, (query, rotated, key, chosen, output, log_sums), (query, rotated, chosen), scale)
    return output, log_sums


def attend_gradient(
    grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    rotated: Tensor,
    key: Tensor,
    chosen: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = torch.empty_like(query), torch.empty_like(rotated), torch.zeros_like(key, dtype=torch.float32)
    tensors = grad, output, log_sums, query, rotated, key, chosen, *grads
    _launch(_attend_gradient, tensors, (query, rotated, chosen), scale)
    return grads
