"""Attention over a pack, as Megatron modules: RoPE by explicit position, shared prefixes, and context parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from megatron_rl.kernels.copies import reorder
from megatron_rl.kernels.layer_passes import Norm, Rope
from megatron_rl.kernels.norm_rope import rotate, split_heads
from megatron_rl.packing.pack import Pack, Span


@dataclass(kw_only=True)
class AttentionInputs(PackedSeqParams):
    """Travels through Megatron's layers as `packed_seq_params`, so recomputation sees its own micro-batch's."""

    pack: Pack
    spans: Sequence[Span]  # the pack's, where the kernel keeps its index between layers
    key_order: Tensor
    rope: Rope


class PackedAttention(torch.nn.Module):
    """Under CP it attends to keys and values gathered from every rank."""

    def __init__(self, config: Any, pg_collection: Any, **unused: Any) -> None:
        super().__init__()
        self.scale = config.softmax_scale or config.kv_channels**-0.5
        self.cp_group, self.passes = pg_collection.cp, config.kernels.layers
        self.kernel = config.kernels.attention

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: AttentionInputs, **unused: Any
    ) -> Tensor:
        query, key = (rotate(heads, packed_seq_params.rope, self.passes) for heads in (query, key))
        return self.attend(query, key, value, packed_seq_params)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs) -> Tensor:
        if self.cp_group.size() > 1:  # an all-gather, whose backward pass is a reduce-scatter
            gathered = gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=self.cp_group)
            key, value = reorder(gathered, inputs.key_order).split([key.shape[-1], value.shape[-1]], -1)
        return self.kernel(query, key, value, inputs.spans, self.scale).flatten(1)


class FusedSelfAttention(SelfAttention):
    """Megatron's, with one pass over the heads in place of its split, its two norms and the rotation."""

    @staticmethod
    def suits(config: Any) -> bool:
        whole_groups = config.num_query_groups >= config.tensor_model_parallel_size
        return whole_groups and not (config.attention_output_gate or config.qk_l2_norm)

    def forward(self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        core, norms = self.core_attention, None
        if self.config.qk_layernorm:
            query, key = self.q_layernorm, self.k_layernorm
            norms = Norm(query.weight, query.eps), Norm(key.weight, key.eps)
        mixed = self.linear_qkv(hidden)[0]
        mixed = mixed.view(len(mixed), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        heads = split_heads(mixed, norms, packed_seq_params.rope, core.passes)
        return self.linear_proj(core.attend(*heads, packed_seq_params)[:, None])


class RingAttention(PackedAttention):
    """Transformer Engine's attention, which passes keys and values round the CP ranks. It cannot share a prefix."""

    def __init__(self, config: Any, pg_collection: Any, layer_number: int, **options: Any) -> None:
        from megatron.core.extensions.transformer_engine import TEDotProductAttention
        from megatron.core.transformer.enums import AttnMaskType

        super().__init__(config, pg_collection)
        self.mask_type = AttnMaskType.causal
        self.ring = TEDotProductAttention(
            config,
            layer_number,
            self.mask_type,
            "self",
            softmax_scale=self.scale,
            k_channels=options.get("k_channels"),
            v_channels=options.get("v_channels"),
            cp_comm_type="p2p",
            pg_collection=pg_collection,
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs) -> Tensor:
        return self.ring(query, key, value.contiguous(), None, self.mask_type, packed_seq_params=inputs)
