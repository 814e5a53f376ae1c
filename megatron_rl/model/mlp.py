"""A layer's MLP: a dense one, or Megatron's MoE layer with our experts."""

from typing import Any

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from megatron_rl.compat.megatron import replace_mlp
from megatron_rl.kernels.swiglu import swiglu
from megatron_rl.model.experts import GroupedExperts
from megatron_rl.model.options import LayerOptions


class DenseMLP(MLP):
    """Megatron's own needs a compiler for its fused activation, and without one keeps two more tensors."""

    def forward(self, hidden: Tensor, **unused: Any) -> tuple[Tensor, None]:
        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0], self.config.kernels.layers))


class SharedExperts(SharedExpertMLP, DenseMLP):
    """Megatron's gate, around the MLP above."""


def local_mlp(stock: Any, config: Any, layer_options: LayerOptions) -> Any:
    """Return Megatron's spec of a layer's MLP with our modules, which compute what `config.mlp_spec` says."""
    return replace_mlp(stock, DenseMLP, SharedExperts, GroupedExperts if layer_options.grouped_experts else None)
