"""A layer's MLP: a dense one, or Megatron's MoE layer with our experts."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from megatron_rl.compat.megatron import replace_mlp
from megatron_rl.kernels.swiglu import activate
from megatron_rl.model.experts import GroupedExperts, activation_of
from megatron_rl.model.options import LayerOptions

# For Megatron's sequential experts.
_FUNCTIONS = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "relu2": lambda x: x.relu().square()}


class DenseMLP(MLP):
    """Megatron's own needs a compiler for its fused activation, and without one keeps two more tensors."""

    def forward(self, hidden: Tensor, **unused: Any) -> tuple[Tensor, None]:
        activation, passes = activation_of(self.config.mlp_spec), self.config.kernels.layers
        return self.linear_fc2(activate(self.linear_fc1(hidden)[0], activation, passes))


class SharedExperts(SharedExpertMLP, DenseMLP):
    """Megatron's gate, around the MLP above."""


class Router(TopKRouter):
    """Megatron's is always in the model's dtype, and has a bias only if every linear layer has one."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.config.mlp_spec.fp32_router:
            self.weight: Tensor = torch.nn.Parameter(self.weight.detach().float())
        if self.config.mlp_spec.bias:
            self.bias = torch.nn.Parameter(self.weight.new_empty(len(self.weight)))


def local_mlp(stock: Any, config: Any, layer_options: LayerOptions) -> Any:
    """Return Megatron's spec of a layer's MLP with our modules, which compute what `config.mlp_spec` says.

    It also sets the fields of `config` that Megatron's modules take their shapes from.
    """
    spec = config.mlp_spec
    assert layer_options.grouped_experts or not spec.needs_grouped_experts
    config.gated_linear_unit, config.moe_latent_size = spec.is_gated, spec.latent
    config.activation_func = _FUNCTIONS[spec.activation]
    experts = GroupedExperts if layer_options.grouped_experts else None
    return replace_mlp(stock, DenseMLP, SharedExperts, experts, Router if spec.bias or spec.fp32_router else None)
