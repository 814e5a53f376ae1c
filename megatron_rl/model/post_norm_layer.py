"""Gemma's layer, which normalizes the outputs of its attention and its MLP before it adds them to the residual."""

from typing import Any

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_rl.model.attention.core import AttentionInputs
from megatron_rl.model.norm import RMSNorm


class PostNormLayer(TransformerLayer):
    """Args:
    scaled: Whether it multiplies its output by `layer_scalar`, a buffer that the checkpoint holds.
    """

    layer_scalar: Tensor | None

    def __init__(self, config: Any, *, scaled: bool, **options: Any) -> None:
        super().__init__(config, **options)
        self.post_attention_layernorm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.post_mlp_layernorm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.register_buffer("layer_scalar", torch.empty(1, dtype=config.params_dtype) if scaled else None)

    def forward(self, hidden_states: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        add = self.mlp_bda(self.training, False)
        normalized = self.input_layernorm(hidden_states)
        output, _ = self.self_attention(normalized, attention_mask=None, packed_seq_params=packed_seq_params)
        hidden = add((self.post_attention_layernorm(output), None), hidden_states, self.hidden_dropout)

        output = self.post_mlp_layernorm(self.mlp(self.pre_mlp_layernorm(hidden))[0])
        hidden = add((output, None), hidden, self.hidden_dropout)
        return hidden if self.layer_scalar is None else hidden * self.layer_scalar, None
