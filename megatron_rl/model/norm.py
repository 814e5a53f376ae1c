"""The layers' RMS norm."""

from typing import Any, cast

import torch
from torch import Tensor

from megatron_rl.kernels.layer_passes import Norm
from megatron_rl.kernels.norm_rope import rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self.passes, self.zero_centered = config.kernels.layers, config.layernorm_zero_centered_gamma

    @property
    def norm(self) -> Norm:
        # In bf16, the sum would lose most of a small weight's bits.
        return Norm(self.weight.float() + 1 if self.zero_centered else self.weight, cast(float, self.eps))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.norm, self.passes)
