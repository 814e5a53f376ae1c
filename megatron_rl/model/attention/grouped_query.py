"""Attention whose query heads share key-value heads in groups, as in Llama. A group may be one head."""

from dataclasses import replace
from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.kernels.norm_rope import split_heads
from megatron_rl.model.attention.core import AttentionInputs


def grouped_query_attention(spec: GroupedQuerySpec, stock: ModuleSpec, config: Any, fused: bool) -> ModuleSpec:
    whole_groups = config.num_query_groups >= config.tensor_model_parallel_size
    in_one_pass = whole_groups and not (fused or config.attention_output_gate or config.qk_l2_norm)
    return replace(stock, module=FusedSelfAttention) if in_one_pass else stock


class FusedSelfAttention(SelfAttention):
    """Megatron's, with one pass over the heads in place of its split, its two norms and the rotation."""

    def forward(self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        core, norms = self.core_attention, None
        if self.config.qk_layernorm:
            norms = self.q_layernorm.norm, self.k_layernorm.norm
        mixed = self.linear_qkv(hidden)[0]
        mixed = mixed.view(len(mixed), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        heads = split_heads(mixed, norms, packed_seq_params.ropes[None], core.passes)
        return self.linear_proj(core.attend(*heads, packed_seq_params)[:, None])
