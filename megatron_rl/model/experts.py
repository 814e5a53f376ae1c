"""A rank's experts as two stacked weights, with one grouped product for each. It needs no Transformer Engine."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_rl.kernels.grouped import accumulating_grouped_linear
from megatron_rl.kernels.swiglu import swiglu


class GroupedLinear(torch.nn.Module):
    def __init__(self, config: Any, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(experts, outputs, inputs, dtype=config.params_dtype))
        self.kernels = config.kernels
        self.gradient_buffers: Mapping[Tensor, Tensor] = {}

    def forward(self, tokens: Tensor, ends: Tensor) -> tuple[Tensor, None]:
        product, total = self.kernels.grouped_linear, self.gradient_buffers.get(self.weight)
        if self.weight.requires_grad and total is not None:
            return accumulating_grouped_linear(tokens, self.weight, ends, total, product, self.kernels.layers), None
        return product(tokens, self.weight, ends), None


class GroupedExperts(torch.nn.Module):
    """Under expert TP, Megatron's dispatcher gives each rank the same tokens, and adds up the outputs."""

    def __init__(self, local_experts: int, config: Any, **unused: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.linear_fc1 = GroupedLinear(config, local_experts, config.hidden_size, 2 * width)
        self.linear_fc2 = GroupedLinear(config, local_experts, width, config.hidden_size)
        self.passes = config.kernels.layers

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`tokens` are sorted by expert, and `weights` has the router's weight for each."""
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        return self.linear_fc2(swiglu(self.linear_fc1(tokens, ends)[0], self.passes, weights), ends)
