"""Gemma 4's MoE layer: routed experts beside a dense MLP, which takes the place of Megatron's shared expert.

The MLP, the router and the experts each normalize the layer's residual stream with a weight of their own.
"""

from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from megatron_rl.kernels.layer_passes import Norm
from megatron_rl.kernels.norm_rope import rms_norm
from megatron_rl.model.norm import RMSNorm


class ExpertsBesideMLP(MoELayer):
    """Attributes:
    expert_scales: A learned factor for each expert, on the router's weights once those add up to 1.
    """

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__(config, **options)

        def norm() -> RMSNorm:
            return RMSNorm(config, config.hidden_size, config.layernorm_epsilon)

        self.pre_dense_norm, self.post_dense_norm = norm(), norm()
        self.pre_experts_norm, self.post_experts_norm = norm(), norm()
        self.router_scale = torch.nn.Parameter(torch.empty(config.hidden_size, dtype=config.params_dtype))
        self.expert_scales = torch.nn.Parameter(torch.empty(config.num_moe_experts, dtype=config.params_dtype))

    def forward(self, hidden: Tensor, **unused: Any) -> tuple[Tensor, None]:
        dense = self.post_dense_norm(self.shared_experts(self.pre_dense_norm(hidden)))

        norm = Norm(self.router_scale.float() * hidden.shape[-1] ** -0.5, self.config.layernorm_epsilon)
        weights, chosen = self.route(rms_norm(hidden, norm, self.config.kernels.layers))  # [tokens, experts]
        tokens, weights = self.preprocess(self.pre_experts_norm(hidden), weights * self.expert_scales, chosen)
        outputs, _ = self.routed_experts_compute(*self.dispatch(tokens, weights))
        routed = self.postprocess(self.combine(outputs), None)
        return dense + self.post_experts_norm(routed), None
