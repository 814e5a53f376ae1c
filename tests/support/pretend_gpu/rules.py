"""What CUDA and NCCL refuse of an operator's tensors, and which operators make the host wait."""

import torch

from tests.support.pretend_gpu.memory import on_gpu, require, tensors_in, was_freed

aten = torch.ops.aten
UNWRITTEN = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.mv, aten.dot, aten._grouped_mm}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_A_HOST_SCALAR = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill_, *_INDEXING}
_READ_BY_THE_HOST = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount}
_READ_BY_THE_HOST |= {aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.allclose}
_NOT_IN_NCCL = {torch.int16, torch.uint16, torch.uint32, torch.uint64}


def _indices(operator, args):
    return list(tensors_in(args[1])) if operator.overloadpacket in _INDEXING and on_gpu(args[0]) else []


def check_operator(operator, args, kwargs, on_host):
    """For an operator with an operand on the GPU. `on_host` has its other operands."""
    kind = operator.overloadpacket
    require(kind not in PRODUCTS or args[0].is_floating_point(), f"{operator} has no integer form on a GPU.")
    indices = _indices(operator, args)
    on_host = [one for one in on_host if not any(one is index for index in indices)]
    if torch.Tag.pointwise in operator.tags or kind in _TAKE_A_HOST_SCALAR:
        written = kwargs.get("out", args[0]) if operator._schema.is_mutable else None
        on_host = [one for one in on_host if one.ndim or one is written]
    shapes = [list(one.shape) for one in on_host]
    require(not on_host, f"{operator} mixes the GPU's tensors with host tensors of shapes {shapes}.")


def causes_to_wait(operator, args, kwargs):
    kind, indices = operator.overloadpacket, _indices(operator, args)
    if kind in _READ_BY_THE_HOST:
        yield kind.__name__
    if operator is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
        yield "repeat_interleave"
    if kind is aten._grouped_mm and args[0].dtype != torch.bfloat16:
        yield "grouped product outside bf16"
    fills = kind is not aten.index and len(indices) == 1 and args[2].numel() == 1  # that becomes masked_fill
    if any(one.dtype == torch.bool and on_gpu(one) for one in indices) and not fills:
        yield "index by a mask"
    if not all(map(on_gpu, indices)):
        yield "index held by the host"


def check_collective(name, operands, *, nccl):
    for one in operands if name != "barrier" else ():
        if not nccl:
            require(not on_gpu(one), f"gloo's {name} got a tensor that is on the GPU.")
            continue
        require(on_gpu(one), f"NCCL's {name} got a host tensor of shape {list(one.shape)}.")
        require(one.dtype not in _NOT_IN_NCCL, f"NCCL has no {one.dtype}.")
        require(one.is_contiguous(), f"NCCL's {name} got a tensor with strides {one.stride()}.")
        require(not was_freed(one), f"NCCL's {name} got memory that was given back.")
