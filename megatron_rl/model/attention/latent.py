"""DeepSeek's multi-head latent attention. Megatron's own applies RoPE inside, by place in the pack and not by position.

The two down projections are copied on every TP rank, which runs them on its own tokens. So only latents are gathered.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from megatron_rl.bridges.specs.latent import LatentSpec
from megatron_rl.model.attention.core import AttentionInputs

_LATENT_EPS = 1e-6  # transformers uses this for the two latent norms, whatever rms_norm_eps is


def latent_attention(spec: LatentSpec, stock: ModuleSpec, config: Any, fused: bool) -> ModuleSpec:
    return ModuleSpec(module=LatentAttention, params={"parts": stock.submodules, "interleaved": spec.interleaved})


class CopiedLinear(torch.nn.Module):
    def __init__(self, config: Any, outputs: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(outputs, config.hidden_size, dtype=config.params_dtype))

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return F.linear(hidden, self.weight), None


class LatentAttention(torch.nn.Module):
    """`parts` are Megatron's MLA submodules, for the classes of the parallel layers, the norms and the core."""

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, parts: Any, interleaved: bool, **unused: Any
    ) -> None:
        super().__init__()
        self.config, self.tp_group, self.interleaved = config, pg_collection.tp, interleaved
        heads, key_width = config.num_attention_heads, config.qk_head_dim + config.qk_pos_emb_head_dim
        common = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": self.tp_group}
        common |= {"skip_bias_add": False, "is_expert": False}

        def column(inputs: int, width: int) -> torch.nn.Module:
            return parts.linear_q_proj(inputs, heads * width, gather_output=False, **common)

        if config.q_lora_rank is None:
            self.linear_q_proj = column(config.hidden_size, key_width)
        else:
            self.linear_q_down_proj = CopiedLinear(config, config.q_lora_rank)
            self.q_layernorm = parts.q_layernorm(config, config.q_lora_rank, _LATENT_EPS)
            self.linear_q_up_proj = column(config.q_lora_rank, key_width)
        self.linear_kv_down_proj = CopiedLinear(config, config.kv_lora_rank + config.qk_pos_emb_head_dim)
        self.kv_layernorm = parts.q_layernorm(config, config.kv_lora_rank, _LATENT_EPS)
        self.linear_kv_up_proj = column(config.kv_lora_rank, config.qk_head_dim + config.v_head_dim)
        self.core_attention = parts.core_attention(
            config, pg_collection, layer_number=layer_number, k_channels=key_width, v_channels=config.v_head_dim
        )
        self.linear_proj = parts.linear_proj(
            heads * config.v_head_dim, config.hidden_size, input_is_parallel=True, **common
        )

    def forward(self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        config, heads = self.config, self.config.num_attention_heads // self.tp_group.size()
        plain, rotated = config.qk_head_dim, config.qk_pos_emb_head_dim
        if config.q_lora_rank is None:
            query = self.linear_q_proj(hidden)[0]
        else:
            query = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)[0]))[0]
        latent, key_rotated = self.linear_kv_down_proj(hidden)[0].split([config.kv_lora_rank, rotated], -1)
        key_value = self.linear_kv_up_proj(self.kv_layernorm(latent.contiguous()))[0]
        if config.sequence_parallel:
            key_rotated = gather_from_sequence_parallel_region(key_rotated.contiguous(), group=self.tp_group)

        query_plain, query_rotated = query.view(len(query), heads, -1).split([plain, rotated], -1)
        key_plain, value = key_value.view(len(query), heads, -1).split([plain, config.v_head_dim], -1)
        query, key = self._head(query_rotated, query_plain), self._head(key_rotated.expand(-1, heads, -1), key_plain)
        return self.linear_proj(self.core_attention(query, key, value, None, packed_seq_params)[:, None])

    def _head(self, rotated: Tensor, plain: Tensor) -> Tensor:
        """Put the entries in the order that `rotate` expects. Queries and keys move alike, so their products stay."""
        halves = (rotated[..., 0::2], rotated[..., 1::2]) if self.interleaved else (rotated,)
        return torch.cat([*halves, plain], -1)
