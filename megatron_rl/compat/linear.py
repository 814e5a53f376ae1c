"""Have Megatron's linear layers add their weight gradients straight to DDP's fp32 buffers, without Apex."""

import contextlib
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.compat.megatron import layers
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.patching import patched


class CopiedLinear(torch.nn.Module):
    """A linear layer that every TP rank has whole. Megatron has one only in Transformer Engine's layers."""

    def __init__(self, inputs: int, outputs: int, *, config: Any, bias: bool, **unused: Any) -> None:
        super().__init__()
        assert not bias
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        self._forward_impl = partial(_linear, {})

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        alone = {"gradient_accumulation_fusion": False, "allreduce_dgrad": False, "sequence_parallel": False}
        return self._forward_impl(input=hidden, weight=self.weight, bias=None, tp_group=None, **alone), None


def without_apex(kernels: KernelSet) -> contextlib.AbstractContextManager[Any]:
    """Supply the one function of Apex that `gradient_accumulation_fusion` needs."""
    apex = SimpleNamespace(wgrad_gemm_accum_fp32=lambda hidden, grad, total: kernels.add_product(total, grad.T, hidden))
    return patched(layers, create=True, fused_weight_gradient_mlp_cuda=apex, _grad_accum_fusion_available=True)


def accumulate_in_place(model: torch.nn.Module, buffers: Mapping[Tensor, Tensor]) -> None:
    for module in model.modules():
        if isinstance(module, layers.ColumnParallelLinear | layers.RowParallelLinear | CopiedLinear):
            module._forward_impl = partial(_linear, buffers)


def _linear(buffers: Mapping[Tensor, Tensor], *, weight: Tensor, **options: Any) -> Tensor:
    if not weight.requires_grad:
        return layers.linear_with_frozen_weight(weight=weight, **options)
    total = buffers.get(weight) if torch.is_grad_enabled() else None
    if total is not None:
        # Given the parameter itself, Megatron would tell DDP to drop any gradient that reaches it in another way.
        weight = weight.view_as(weight)
        vars(weight)["main_grad"] = total
    options["gradient_accumulation_fusion"] = total is not None
    return layers.linear_with_grad_accumulation_and_async_allreduce(weight=weight, **options)
