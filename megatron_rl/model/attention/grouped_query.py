"""Attention whose query heads share key-value heads in groups, as in Llama. A group may be one head.

The fused projection holds one group after another: its query heads, each followed by any gate, then its key, and then
its value. TP cuts those rows evenly, also where several ranks share a group.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel as tp
from torch import Tensor

from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.kernels.layer_passes import Norm
from megatron_rl.kernels.norm_rope import rms_norm, split_heads
from megatron_rl.model.attention.core import AttentionInputs


def is_left_to_megatron(spec: GroupedQuerySpec, config: Any, fused: bool) -> bool:
    """Whether Megatron's own attention runs around our core. `fused` says that Transformer Engine is in use."""
    shares_groups = config.num_query_groups < config.tensor_model_parallel_size
    return spec.fits_transformer_engine and (
        fused or shares_groups or config.attention_output_gate or config.qk_l2_norm
    )


class GroupedQueryAttention(torch.nn.Module):
    """`parts` are Megatron's submodules, for the classes of the parallel layers, the norms and the core.

    Each rank has the two norms whole, and uses them on its own heads. Megatron knows them by their names, and adds up
    their gradients over TP.
    """

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, parts: Any, spec: GroupedQuerySpec, **unused: Any
    ) -> None:
        super().__init__()
        self.config, self.spec, self.tp_group = config, spec, pg_collection.tp
        self.heads, self.groups, self.width = heads, groups, width = spec.shape(config.hf)
        self.sharers = max(1, self.tp_group.size() // groups)  # the ranks that have one key-value head
        common = {"config": config, "init_method": config.init_method, "tp_group": self.tp_group}
        common |= {"skip_bias_add": False, "is_expert": False}

        self.core_attention = parts.core_attention(config, pg_collection, layer_number=layer_number, k_channels=width)
        # It adds its bias after the sum over TP, and so once.
        self.linear_proj = parts.linear_proj(
            heads * width, config.hidden_size, bias=spec.output_bias, input_is_parallel=True, **common
        )
        self.linear_qkv = parts.linear_qkv(
            config.hidden_size, spec.rows(config.hf), bias=config.add_qkv_bias, gather_output=False, **common
        )
        if config.qk_layernorm:
            spanned = (heads, groups) if spec.norm_across_heads else (1, 1)
            self.q_layernorm, self.k_layernorm = (
                parts.q_layernorm(config, count * width, config.layernorm_epsilon) for count in spanned
            )
        own_heads = heads // self.tp_group.size()
        self.sinks = torch.nn.Parameter(torch.empty(own_heads, dtype=config.params_dtype)) if spec.sinks else None

    def forward(self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        spec, core, norms = self.spec, self.core_attention, None
        mixed, gate = self._project(hidden)
        if spec.norm_across_heads:
            mixed = self._norm_across_heads(mixed)
        elif self.config.qk_layernorm:
            norms = self.q_layernorm.norm, self.k_layernorm.norm
        rope = packed_seq_params.ropes[spec.rope_key] if spec.rotates else None
        query, key, value = split_heads(mixed, norms, rope, core.passes)
        if spec.value_norm:
            value = rms_norm(value, Norm(value.new_ones(self.width), self.config.layernorm_epsilon), core.passes)
        output = core.attend(query, key, value, packed_seq_params, window=spec.window, sinks=self.sinks)
        if gate is not None:
            output = output * gate.sigmoid().flatten(1)
        return self.linear_proj(output[:, None])

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return this rank's heads as `split_heads` takes them, and any gates of its query heads."""
        spec, rank, gate = self.spec, self.tp_group.rank(), None
        mixed = self.linear_qkv(hidden)[0]
        if self.sharers > 1:  # backward, a reduce-scatter adds up what each sharer finds for the key and the value
            mixed = tp.all_gather_last_dim_from_tensor_parallel_region(mixed, self.tp_group)
            mixed = mixed.chunk(self.groups, -1)[rank // self.sharers]
        mixed = mixed.view(len(mixed), max(1, self.groups // self.tp_group.size()), -1, self.width)
        if self.sharers == 1 and not (spec.gated or spec.keys_as_values):
            return mixed, None
        last = 1 if spec.keys_as_values else 2
        queries, key_value = mixed.split([mixed.shape[2] - last, last], 2)
        queries = queries.chunk(self.sharers, 2)[rank % self.sharers]
        if spec.gated:
            queries, gate = queries.unflatten(2, (-1, 2)).unbind(3)
        return torch.cat([queries, key_value.expand(-1, -1, 2, -1)], 2), gate

    def _norm_across_heads(self, mixed: Tensor) -> Tensor:
        """One all-reduce adds up the squares of both norms, and backward one more adds up their gradients."""
        query, key, value = mixed.split([mixed.shape[2] - 2, 1, 1], 2)
        lengths = [torch.linalg.vector_norm(one, dim=(1, 2, 3), dtype=torch.float32) for one in (query, key)]
        squares = tp.reduce_from_tensor_model_parallel_region(torch.stack(lengths).square(), self.tp_group)
        squares = tp.copy_to_tensor_model_parallel_region(squares, self.tp_group)

        def normalized(heads: Tensor, total: Tensor, norm: Norm, copies: int) -> Tensor:
            weight = norm.weight.view(-1, *heads.shape[1:])[self.tp_group.rank() // copies]
            scale = (total / (copies * len(norm.weight)) + norm.eps).rsqrt()
            return ((heads * scale[:, None, None, None]).to(heads.dtype) * weight).to(heads.dtype)

        query = normalized(query, squares[0], self.q_layernorm.norm, 1)
        return torch.cat([query, normalized(key, squares[1], self.k_layernorm.norm, self.sharers), value], 2)
