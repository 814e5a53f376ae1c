"""DeepSeek's multi-head latent attention. Megatron's own applies RoPE inside, by place in the pack and not by position.

The two down projections are copied on every TP rank, which runs them on its own tokens. So only latents and the rotated
key are gathered, over TP and over CP, and each rank expands them for its own heads. Transformer Engine's ring attention
is the exception: it passes expanded keys and values round the CP ranks.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.bridges.specs.latent import LatentSpec
from megatron_rl.compat.linear import CopiedLinear
from megatron_rl.kernels.copies import reorder
from megatron_rl.kernels.layer_passes import Rope
from megatron_rl.kernels.norm_rope import rotate
from megatron_rl.model.attention.core import AttentionInputs, RingAttention


def rope_order(rotated: Tensor, *plain: Tensor, interleaved: bool) -> Tensor:
    """Put a head's entries in the order that `rotate` expects. Queries and keys move alike, so their products stay."""
    halves = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else (rotated,)
    return torch.cat([*halves, *plain], -1)


class LatentAttention(torch.nn.Module):
    """`parts` are Megatron's MLA submodules, for the classes of the parallel layers, the norms and the core."""

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, parts: Any, spec: LatentSpec, **unused: Any
    ) -> None:
        super().__init__()
        self.config, self.interleaved, self.passes = config, spec.interleaved, config.kernels.layers
        self.tp_group, self.cp_group = pg_collection.tp, pg_collection.cp
        heads, key_width = config.num_attention_heads, config.qk_head_dim + config.qk_pos_emb_head_dim
        self.heads = heads // self.tp_group.size()
        common = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": self.tp_group}
        common |= {"skip_bias_add": False, "is_expert": False}

        def column(inputs: int, width: int) -> torch.nn.Module:
            return parts.linear_q_proj(inputs, heads * width, gather_output=False, **common)

        def copied(width: int) -> torch.nn.Module:
            return CopiedLinear(config.hidden_size, width, **common)

        if config.q_lora_rank is None:
            self.linear_q_proj = column(config.hidden_size, key_width)
        else:
            self.linear_q_down_proj = copied(config.q_lora_rank)
            self.q_layernorm = parts.q_layernorm(config, config.q_lora_rank, config.layernorm_epsilon)
            if (tp := self.tp_group.size()) > 1 and not config.sequence_parallel:
                # Each copy gets the whole gradient, and Megatron adds up the copies of any norm of this name.
                self.q_layernorm.weight.register_hook(lambda grad: grad / tp)
            self.linear_q_up_proj = column(config.q_lora_rank, key_width)
        self.linear_kv_down_proj = copied(config.kv_lora_rank + config.qk_pos_emb_head_dim)
        self.kv_layernorm = parts.q_layernorm(config, config.kv_lora_rank, config.layernorm_epsilon)
        self.linear_kv_up_proj = column(config.kv_lora_rank, config.qk_head_dim + config.v_head_dim)
        self.core_attention = parts.core_attention(
            config, pg_collection, layer_number=layer_number, k_channels=key_width, v_channels=config.v_head_dim
        )
        self.linear_proj = parts.linear_proj(
            heads * config.v_head_dim, config.hidden_size, input_is_parallel=True, **common
        )

    def forward(self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        config, inputs, core = self.config, packed_seq_params, self.core_attention
        if config.q_lora_rank is None:
            query = self.linear_q_proj(hidden)[0]
        else:
            query = self.linear_q_up_proj(self._query_latent(hidden))[0]
        query_plain, query_rotated = self._split_heads(query)
        query = rope_order(query_rotated, query_plain, interleaved=self.interleaved)

        if self.cp_group.size() == 1 or isinstance(core, RingAttention):
            key_plain, key_rotated, value = self._expand(*self._latents(hidden))
            key = rope_order(key_rotated.expand(-1, self.heads, -1), key_plain, interleaved=self.interleaved)
            return self.linear_proj(core(query, key, value, None, inputs)[:, None])

        latents = self._latents_over_cp(hidden, inputs).split([config.kv_lora_rank, config.qk_pos_emb_head_dim], -1)
        order, expanded = self._key_order(inputs), self._expand(*(part.contiguous() for part in latents))
        key_plain, key_rotated, value = (reorder(part, order) for part in expanded)
        key = torch.cat([key_rotated.expand(-1, self.heads, -1), key_plain], -1)
        query = rotate(query, inputs.ropes[None], self.passes)
        output = config.kernels.attention(query, key, value, inputs.spans, core.scale)
        return self.linear_proj(output.flatten(1)[:, None])

    def _query_latent(self, hidden: Tensor) -> Tensor:
        return self.q_layernorm(self.linear_q_down_proj(hidden)[0])

    def _split_heads(self, projected: Tensor) -> tuple[Tensor, Tensor]:
        """Return each head's entries that take no RoPE, and its others: a query's rotated ones, or a key's value."""
        heads, plain = projected.view(len(projected), self.heads, -1), self.config.qk_head_dim
        first, second = heads.split([plain, heads.shape[-1] - plain], -1)
        return first, second

    def _latents(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized latent, and the part of the key that takes RoPE."""
        widths = [self.config.kv_lora_rank, self.config.qk_pos_emb_head_dim]
        latent, key_rotated = self.linear_kv_down_proj(hidden)[0].split(widths, -1)
        return self.kv_layernorm(latent.contiguous()), key_rotated

    def _latents_over_cp(self, hidden: Tensor, inputs: AttentionInputs) -> Tensor:
        """Return the latent beside the key after RoPE, for this TP rank's tokens of every CP rank."""
        latent, key = self._latents(hidden)
        key = rotate(rope_order(key, interleaved=self.interleaved), self._own_rope(inputs), self.passes)
        return gather_from_sequence_parallel_region(torch.cat([latent, key], -1), group=self.cp_group)

    def _expand(self, latent: Tensor, key_rotated: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the key's two parts and the value, for the tokens of every TP rank."""
        key_plain, value = self._split_heads(self.linear_kv_up_proj(latent)[0])
        return key_plain, self._for_all_heads(key_rotated), value

    def _for_all_heads(self, shared: Tensor) -> Tensor:
        """Bring together what the heads of every TP rank read. The backward pass adds up the ranks' gradients."""
        if self.config.sequence_parallel:
            return gather_from_sequence_parallel_region(shared.contiguous(), group=self.tp_group)
        # Flat, since Megatron leaves a gradient unreduced if it is not contiguous.
        return copy_to_tensor_model_parallel_region(shared.flatten(), group=self.tp_group).view(shared.shape)

    def _own_tokens(self, inputs: AttentionInputs) -> slice:
        """Which of the CP rank's tokens this rank has between the layers."""
        count = len(inputs.pack.tokens)
        if not self.config.sequence_parallel:
            return slice(0, count)
        each, rank = count // self.tp_group.size(), self.tp_group.rank()
        return slice(rank * each, (rank + 1) * each)

    def _own_rope(self, inputs: AttentionInputs) -> Rope:
        return Rope(*(table[self._own_tokens(inputs)] for table in inputs.ropes[None]))

    def _key_order(self, inputs: AttentionInputs) -> Tensor:
        """Return what puts rows in pack order that were gathered first over CP, and then over TP."""
        order, tp, cp = inputs.key_order, self.tp_group.size(), self.cp_group.size()
        if not self.config.sequence_parallel:
            return order
        return torch.arange(len(order), device=order.device).view(tp, cp, -1).transpose(0, 1).flatten()[order]
