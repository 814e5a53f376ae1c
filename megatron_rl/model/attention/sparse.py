"""MLA over the keys that a frozen indexer chooses.

Keys and values are never expanded. The up projection of the keys is absorbed into the queries, each head attends to the
latents themselves, and the up projection of the values comes last.

A micro-batch's keys are chosen once. Recomputation reads that choice again, and so do the layers without an indexer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.bridges.specs.sparse import SparseSpec
from megatron_rl.kernels.copies import reorder
from megatron_rl.kernels.layer_passes import Rope
from megatron_rl.kernels.norm_rope import rotate
from megatron_rl.kernels.sparse_attention import attend_to_chosen, choose_keys
from megatron_rl.model.attention.core import AttentionInputs
from megatron_rl.model.attention.latent import LatentAttention, rope_order

_KEY_EPS = 1e-6  # transformers uses this, whatever rms_norm_eps is


class Indexer(torch.nn.Module):
    """It is frozen. Every TP rank has all of it, so that no score is a sum over ranks."""

    def __init__(self, config: Any, spec: SparseSpec) -> None:
        super().__init__()
        self.passes, self.interleaved = config.kernels.layers, spec.indexer_interleaved
        heads, width = config.hf.index_n_heads, config.hf.index_head_dim

        def frozen(*shape: int, dtype: torch.dtype = config.params_dtype) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)

        self.query_weight = frozen(heads * width, config.q_lora_rank)
        self.key_weight, self.heads_weight = frozen(width, config.hidden_size), frozen(heads, config.hidden_size)
        norm_dtype = torch.float32 if spec.indexer_norm_in_fp32 else config.params_dtype
        self.key_norm_weight, self.key_norm_bias = frozen(width, dtype=norm_dtype), frozen(width, dtype=norm_dtype)

    def forward(self, hidden: Tensor, query_latent: Tensor, rope: Rope) -> tuple[Tensor, Tensor, Tensor]:
        """Return the query, the heads' weights and the key. A score's constant factors change no choice."""
        width, norm = len(self.key_weight), (self.key_norm_weight.float(), self.key_norm_bias.float())
        query = F.linear(query_latent, self.query_weight).view(len(hidden), -1, width)
        key = F.layer_norm(F.linear(hidden, self.key_weight).float(), (width,), *norm, _KEY_EPS).to(hidden.dtype)
        weights = F.linear(hidden, self.heads_weight).float()
        return self._rotate(query, rope), weights[:, 0], self._rotate(key, rope)[:, 0]

    def _rotate(self, heads: Tensor, rope: Rope) -> Tensor:
        rotated = 2 * rope.cos.shape[-1]
        ordered = rope_order(heads[..., :rotated], heads[..., rotated:], interleaved=self.interleaved)
        return rotate(ordered, rope, self.passes)


def _choices(*unused: Any) -> dict[int, Tensor]:
    """A micro-batch's chosen keys for this rank's own tokens, by the number of the layer that chose them."""
    return {}


class SparseAttention(LatentAttention):
    def __init__(self, config: Any, layer_number: int, spec: SparseSpec, **options: Any) -> None:
        super().__init__(config, layer_number, spec=spec, **options)
        self.choosing_layer = layer_number - spec.layers_back
        if not spec.layers_back:
            self.indexer = Indexer(config, spec)

    def forward(self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any) -> tuple[Tensor, None]:
        inputs, query_latent = packed_seq_params, self._query_latent(hidden)
        order = self._key_order(inputs)
        chosen = self._chosen_keys(hidden, query_latent, order, inputs)
        key = reorder(self._for_all_heads(self._latents_over_cp(hidden, inputs))[:, 0], order)

        plain, rotated = self._split_heads(self.linear_q_up_proj(query_latent)[0])
        rotated = rotate(rope_order(rotated, interleaved=self.interleaved), inputs.ropes[None], self.passes)
        to_keys, to_values = self._up_projections(hidden)
        query, scale = plain.transpose(0, 1) @ to_keys.mT, self.core_attention.scale
        mixed = attend_to_chosen(query, rotated.transpose(0, 1), key, chosen, scale, self.config.kernels.sparse)
        return self.linear_proj((mixed @ to_values).transpose(0, 1).flatten(1)[:, None])

    def _up_projections(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the matrices for this rank's keys and values, each `[heads, latent, width]`.

        They are the layer's output for the identity matrix, and so include any adapter that is switched on.
        """
        identity = torch.eye(self.config.kv_lora_rank, dtype=like.dtype, device=like.device)
        if self.config.sequence_parallel:  # the layer gathers its input
            identity = identity.chunk(self.tp_group.size())[self.tp_group.rank()]
        to_keys, to_values = self._split_heads(self.linear_kv_up_proj(identity[:, None])[0])
        return to_keys.transpose(0, 1), to_values.transpose(0, 1)

    @torch.no_grad()
    def _chosen_keys(self, hidden: Tensor, query_latent: Tensor, order: Tensor, inputs: AttentionInputs) -> Tensor:
        """Return them for all of the CP rank's tokens. Under sequence parallelism each TP rank chooses for its own."""
        choices = inputs.once(_choices)
        if self.choosing_layer not in choices:
            if not inputs.goes_backward:
                choices.clear()
            query, weights, key = self.indexer(hidden, query_latent, self._own_rope(inputs))
            key = self._over_tp(gather_from_sequence_parallel_region(key, group=self.cp_group)).index_select(0, order)
            first, count, kernels = (
                self._own_tokens(inputs).start,
                self.config.hf.index_topk,
                self.config.kernels.sparse,
            )
            choices[self.choosing_layer] = choose_keys(query, weights, key, inputs.spans, first, count, kernels)
        return self._over_tp(choices[self.choosing_layer])

    def _over_tp(self, own: Tensor) -> Tensor:
        return gather_from_sequence_parallel_region(own, group=self.tp_group) if self.config.sequence_parallel else own
