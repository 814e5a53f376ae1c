"""A pretend GPU whose floating-point tensors have no values, so that a step of any size fits in a laptop.

Integer tensors stay real, so packing, routing and the all-to-all's sizes work. Routers choose at random, and every
other rank is taken to do what this one does.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.pretend_gpu import PretendGpu
from tests.support.pretend_gpu.memory import on_gpu, storage_of, tensors_in
from tests.support.pretend_gpu.rules import PRODUCTS, UNWRITTEN

aten = torch.ops.aten
_ATTENTION = {aten._flash_attention_forward, aten._flash_attention_backward}
_GATHERS = {aten.index_select, aten.index, aten.embedding, aten.gather}
_SCATTERS = {aten.scatter_add_, aten.index_add_}
_ONLY_WRITE = {aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_full, aten.new_ones, aten.zero_, aten.fill_}
# A Triton kernel reads or writes each of its tensors once, but for these, which it reads and then writes.
_OVERWRITTEN = {"_softmax_gradient": "logits", "_divergence_gradient": "student"}
_OVERWRITTEN |= {"_activate_gradient": "source", "_add_expert_gradients": "total"}
_TRITON_KINDS = dict.fromkeys(("_moments", "_softmax_gradient", "_divergence_sums", "_divergence_gradient"), "head")
_TRITON_KINDS |= {"_add_expert_gradients": "product"}


def _bytes(tensors: Any) -> int:
    return sum(min(one.nbytes, storage_of(one).nbytes()) for one in tensors_in(tensors))


def _hollow(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty_like(tensor, device="meta")


def _settled(tensor: Tensor, to_gpu: bool) -> Tensor:
    if to_gpu and tensor.is_floating_point():
        return _hollow(tensor)
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor


def _in_a_layer() -> bool:
    """All of the backward pass counts, since its nodes do not say whose they are."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("transformer_layer.py"):
        frame = frame.f_back
    return frame is not None or torch._C._current_autograd_node() is not None


class HollowGpu(PretendGpu):
    """Attributes:
    kernels, moved: By kind and line of source, the kernels launched and the bytes that they read and write.
    operators: Calls that touch the GPU's tensors, views and Triton's launches included. Each costs the host time.
    """

    carrier = "fake"
    not_the_caller = (*PretendGpu.not_the_caller, __file__)

    def __init__(self) -> None:
        super().__init__()
        self._routes = torch.Generator().manual_seed(0)
        self.start_counting()

    def start_counting(self) -> None:
        self.kernels: Counter[tuple[str, str]] = Counter()
        self.moved: Counter[tuple[str, str]] = Counter()
        self.operators = self.waits_in_layers = 0
        self.waits.clear()
        self.memory.peak = self.memory.allocated

    def _count(self, kind: str, moved: int, site: str | None = None) -> None:
        key = kind, site or self.caller()
        self.kernels[key] += 1
        self.moved[key] += moved

    def wait(self, cause: str) -> None:
        self.waits_in_layers += _in_a_layer()
        super().wait(cause)

    def readable(self, data: Any) -> Any:
        return tree_map_only(Tensor, lambda one: 1.0, data)

    def on_launch(self, name: str, named_tensors: dict[str, Tensor], run: Callable[[], None]) -> None:
        super().on_launch(name, named_tensors, lambda: None)
        self.operators += 1
        moved = _bytes([named_tensors, named_tensors.get(_OVERWRITTEN.get(name, ""))])
        self._count(_TRITON_KINDS.get(name, "elementwise"), moved, f"Triton's {name}")

    def on_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.operators += any(map(on_gpu, tensors_in(args)))
        return super().on_operator(operator, args, kwargs)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], to_gpu: bool) -> Any:
        kind, hollow = operator.overloadpacket, any(one.is_meta for one in tensors_in((args, kwargs)))
        if not (to_gpu or hollow):
            return operator(*args, **kwargs)
        if kind is aten._local_scalar_dense:
            return 1.0 if hollow else operator(*args)
        result = self._result(operator, args, kwargs, hollow, to_gpu)
        if not operator._schema.is_mutable:
            result = tree_map_only(Tensor, lambda one: _settled(one, to_gpu), result)
        if kind is aten.topk:
            result = result[0], torch.rand(args[0].shape, generator=self._routes).topk(*args[1:]).indices
        if kind not in UNWRITTEN and kind is not aten._unsafe_view:
            name = "product" if kind in PRODUCTS else "attention" if kind in _ATTENTION else "elementwise"
            self._count(name, _traffic(kind, args, kwargs, result))
        return result

    def _result(self, operator: Any, args: Any, kwargs: dict[str, Any], hollow: bool, to_gpu: bool) -> Any:
        kind = operator.overloadpacket
        if operator._schema.is_mutable and hollow and torch.Tag.inplace_view not in operator.tags:
            written = [kwargs[one.name] for one in operator._schema.arguments if one.is_out] or args[:1]
            return written[0] if operator._schema.returns else None
        if kind is aten.masked_select and hollow:
            return args[0].new_empty(int(args[1].sum()))
        if kind is aten._flash_attention_forward:
            log_norm = args[0].new_empty(args[0].shape[1::-1], dtype=torch.float32)
            return torch.empty_like(args[0]), log_norm, *(args[0].new_empty(0) for _ in range(3))
        if kind is aten._flash_attention_backward:  # it holds an fp32 query gradient, and keys' for each query head
            scratch = args[1].new_empty(2 * args[1].numel() + 2 * len(args[2]) * args[1][0].numel())
            gradients = tuple(torch.empty_like(one) for one in args[1:4])
            for one in (scratch, *gradients):
                self.memory.mark(one)
            return gradients
        if kind is aten._grouped_mm:
            left, right, ends = args[:3]
            return left.new_empty((*(() if right.ndim == 3 else (len(ends),)), len(left), right.shape[-1]))
        if "device" in kwargs or kind is aten._to_copy:
            source = next(tensors_in(args), None)
            usual = torch.long if kind is aten.arange else torch.float32 if source is None else source.dtype
            hollow |= to_gpu and (kwargs.get("dtype") or usual).is_floating_point
            kwargs = {**kwargs, "device": "meta" if hollow else "cpu"}
        if hollow:
            args, kwargs = tree_map_only(Tensor, _hollow, (args, kwargs))
        return operator(*args, **kwargs)

    def communicate(self, operator: Any, args: Any, kwargs: dict[str, Any], group: dist.ProcessGroup) -> Any:
        tensors = list(tensors_in(args))
        if group.size() > 1 and group.group_name in self.nccl_calls:
            self._count("collective", max(one.nbytes for one in tensors))
        if not any(one.is_meta for one in tensors):
            return operator(*args, **kwargs)
        work = dist.all_reduce(torch.zeros(1), group=group, async_op=True).boxed()
        return work if len(operator._schema.returns) == 1 else (args[0], work)


def _traffic(kind: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Each operand is read once and each result written once, except where an operator touches only part of one."""
    if kind in (aten.addmm, aten.addmm_):
        return _bytes([args[1:3], result, result if kwargs.get("beta", 1) else None])
    if kind in _GATHERS:
        return 2 * _bytes(result)
    if kind in _SCATTERS:  # the source, and an atomic read and write, which cost twice as much
        return 5 * _bytes(args[3])
    if kind in _ONLY_WRITE:
        return _bytes(result)
    return _bytes(args[:2] if kind is aten.copy_ else (args, kwargs, result))
