"""The operators that have no CPU form, or a more lenient one. Each refuses what its CUDA kernel refuses."""

import math
from itertools import pairwise

import torch

from tests.support.pretend_gpu.memory import require

aten = torch.ops.aten


def _flash_blocks(
    query, key, value, query_edges, key_edges, most_queries, most_keys, dropout, causal, *, scale, **window
):
    """Yield each sequence's rows, its keys, and its scores as `[heads, rows, keys]`."""
    require(query.dtype == key.dtype == value.dtype and query.itemsize == 2, "Flash attention needs bf16 or fp16.")
    require(query_edges.dtype == key_edges.dtype == torch.int32, "Flash attention's edges must be int32.")
    require(key.shape == value.shape and key.shape[2] == query.shape[2], "Flash attention has one head size.")
    require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "A head's size must be a multiple of 8, up to 256.")
    require(query.shape[1] % key.shape[1] == 0, "The key heads must divide the query heads.")
    require(query.stride(2) == key.stride(2) == value.stride(2) == 1, "A head's entries must be adjacent.")
    require(len(query_edges) == len(key_edges) > 1 and dropout == 0, "There must be a sequence, and no dropout.")
    require((query_edges[-1], key_edges[-1]) == (len(query), len(key)), "Rows past the edges would hold garbage.")
    key = _for_each_query_head(key, query)
    for asking, seen in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[slice(*asking)].float(), key[slice(*seen)]) * scale
        rows, columns = scores.shape[1:]
        require(0 < rows <= most_queries and 0 < columns <= most_keys, "A sequence is empty, or over the longest.")
        hidden = _hidden(rows, columns, causal, **window)
        yield slice(*asking), slice(*seen), scores.masked_fill_(hidden, -math.inf)


def _hidden(rows, columns, causal, window_size_left=None, window_size_right=None):
    """The last query is at the last key. A window counts the keys on each side of a query's own, and -1 has no end."""
    left, right = (columns if size is None or size < 0 else size for size in (window_size_left, window_size_right))
    ahead = torch.arange(columns) - torch.arange(columns - rows, columns)[:, None]
    return (ahead < -left) | (ahead > (0 if causal else right))


def _for_each_query_head(heads, query):
    return heads.float().repeat_interleave(query.shape[1] // heads.shape[1], 1)


def _flash_forward(query, key, value, *options, **keywords):
    output, log_norm = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    spread = _for_each_query_head(value, query)
    for rows, keys, scores in _flash_blocks(query, key, value, *options[:-1], **keywords):
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(2), spread[keys])
        log_norm[:, rows] = scores.logsumexp(2)
    return output, log_norm, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), torch.empty(0)


def _flash_backward(grad, query, key, value, output, log_norm, *options, scale, **window):
    require(grad.dtype == output.dtype == query.dtype, "Flash attention's gradient must have the query's dtype.")
    require(log_norm.shape == (query.shape[1], len(query)), "The log-sum-exp must be the forward call's own.")
    require(log_norm.dtype == torch.float32 and log_norm.is_contiguous(), "The log-sum-exp is read as dense fp32.")
    grad, wide_key, wide_value = grad.float(), _for_each_query_head(key, query), _for_each_query_head(value, query)
    for_query, for_key, for_value = (torch.zeros(one.shape) for one in (query, wide_key, wide_value))
    for rows, keys, scores in _flash_blocks(query, key, value, *options[:-2], scale=scale, **window):
        weights, centre = (scores - log_norm[:, rows, None]).exp(), (grad[rows] * output[rows]).sum(2).T[..., None]
        for_scores = weights * (torch.einsum("qhd,khd->hqk", grad[rows], wide_value[keys]) - centre) * scale
        for_query[rows] = torch.einsum("hqk,khd->qhd", for_scores, wide_key[keys])
        for_key[keys] = torch.einsum("hqk,qhd->khd", for_scores, query[rows].float())
        for_value[keys] = torch.einsum("hqk,qhd->khd", weights, grad[rows])
    summed = (one.unflatten(1, (key.shape[1], -1)).sum(2) for one in (for_key, for_value))
    return tuple(one.to(query.dtype) for one in (for_query, *summed))


def _widening_addmm(total, left, right, dtype, *, beta=1, alpha=1, out=None):
    require(left.dtype == right.dtype and total.dtype in (left.dtype, dtype), "addmm's dtypes do not go together.")
    require(dtype == left.dtype or (dtype == torch.float32 and left.itemsize == 2), "Only halves widen, to fp32.")
    return torch.addmm(total.to(dtype), left.to(dtype), right.to(dtype), beta=beta, alpha=alpha, out=out)


def _grouped_mm(left, right, offs=None, *rest):
    """The CPU's operator checks dtypes and strides. These checks are the CUDA kernel's own, and most of them abort."""
    require(all(one.storage_offset() * one.itemsize % 16 == 0 for one in (left, right)), "An operand is not aligned.")
    sizes, ragged_sum = offs.diff(prepend=offs.new_zeros(1)), left.ndim == right.ndim == 2
    require(len(offs) < 1024 and sizes.min() >= 0, "There are 1024 groups or more, or their ends go backward.")
    require(offs[-1] == left.shape[int(ragged_sum)], "Rows after the last group would hold garbage.")
    along_memory = left.stride(1) == 1 or right.stride(0) == 1 if ragged_sum else left.stride(0) == 1
    if along_memory and left.dtype == torch.bfloat16:
        require(not (sizes[:-1] % 8).any(), "Groups that are cut along memory must be multiples of 16 bytes.")
    return aten._grouped_mm(left, right, offs, *rest)


def _histc(values, *args, **kwargs):
    """Only CUDA's takes integers."""
    return aten.histc(values.double(), *args, **kwargs).to(values.dtype)


EMULATIONS = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten.addmm.dtype: _widening_addmm,
    aten.addmm.dtype_out: _widening_addmm,
    aten._grouped_mm.default: _grouped_mm,
    aten.histc.default: _histc,
}
