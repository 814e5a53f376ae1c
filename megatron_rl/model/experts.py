"""A rank's experts as two stacked weights, with one grouped product for each. It needs no Transformer Engine."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from torch import Tensor

from megatron_rl.bridges.specs.mlp import MLPSpec
from megatron_rl.kernels.expert_bias import add_expert_bias, expert_membership
from megatron_rl.kernels.grouped import accumulating_grouped_linear
from megatron_rl.kernels.layer_passes import Activation
from megatron_rl.kernels.swiglu import activate


class GroupedLinear(torch.nn.Module):
    def __init__(self, config: Any, experts: int, inputs: int, outputs: int, biases: int = 0) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(experts, outputs, inputs, dtype=config.params_dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(experts, biases)) if biases else None
        self.kernels = config.kernels
        self.gradient_buffers: Mapping[Tensor, Tensor] = {}

    def forward(self, tokens: Tensor, ends: Tensor) -> tuple[Tensor, None]:
        product, total = self.kernels.grouped_linear, self.gradient_buffers.get(self.weight)
        if self.weight.requires_grad and total is not None:
            return accumulating_grouped_linear(tokens, self.weight, ends, total, product, self.kernels.layers), None
        return product(tokens, self.weight, ends), None

    def add_bias(self, output: Tensor, shares: Tensor, first: int = 0) -> Tensor:
        """`forward` leaves the bias out."""
        assert self.bias is not None
        total = self.gradient_buffers.get(self.bias)
        return add_expert_bias(output, shares, self.bias, first, total, self.kernels.add_product)


class GroupedExperts(torch.nn.Module):
    """Under expert TP, Megatron's dispatcher gives each rank the same tokens, and adds up the outputs.

    So the ranks divide the down projection's bias too, and each adds its part to the columns that the part belongs to.
    """

    def __init__(self, local_experts: int, config: Any, **unused: Any) -> None:
        super().__init__()
        spec, ranks = config.mlp_spec, config.expert_tensor_parallel_size
        outer, width = spec.latent or config.hidden_size, config.moe_ffn_hidden_size // ranks
        inner = (spec.matrices - 1) * width
        self.linear_fc1 = GroupedLinear(config, local_experts, outer, inner, biases=inner * spec.bias)
        self.linear_fc2 = GroupedLinear(config, local_experts, width, outer, biases=outer // ranks * spec.bias)
        self.passes, self.activation = config.kernels.layers, activation_of(spec)
        self.first_biased = outer // ranks * mpu.get_expert_tensor_parallel_rank()

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`tokens` are sorted by expert, and `weights` has the router's weight for each."""
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        inner = self.linear_fc1(tokens, ends)[0]
        if self.linear_fc1.bias is None:
            return self.linear_fc2(activate(inner, self.activation, self.passes, weights), ends)
        membership = expert_membership(tokens, ends)
        hidden = activate(self.linear_fc1.add_bias(inner, membership), self.activation, self.passes, weights)
        shares = membership * weights[:, None].to(tokens.dtype)
        return self.linear_fc2.add_bias(self.linear_fc2(hidden, ends)[0], shares, self.first_biased), None


def activation_of(spec: MLPSpec) -> Activation | None:
    """None stands for plain SwiGLU."""
    if spec.activation != "silu":
        return Activation(spec.activation)
    return None if spec.limit is None else Activation("clamped", spec.limit, spec.alpha)
