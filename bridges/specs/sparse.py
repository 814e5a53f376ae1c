"""MLA over the keys that a frozen indexer chooses: DeepSeek's sparse attention."""

from dataclasses import dataclass
from typing import Any

from megatron_rl.bridges.rules import WeightRule
from megatron_rl.bridges.specs.base import AttentionCosts
from megatron_rl.bridges.specs.latent import LatentSpec

_INDEXER = {
    "query_weight": "wq_b.weight",
    "key_weight": "wk.weight",
    "key_norm_weight": "k_norm.weight",
    "key_norm_bias": "k_norm.bias",
    "heads_weight": "weights_proj.weight",
}


@dataclass(frozen=True, kw_only=True)
class SparseSpec(LatentSpec):
    """Attributes:
    indexer_interleaved: As `interleaved`, for the indexer's RoPE.
    indexer_norm_in_fp32: Whether the checkpoint has the indexer's norm in fp32. It then stays so in a bf16 model.
    layers_back: How far before this layer the one is whose indexer chooses its keys. 0 if it has its own.
    """

    indexer_interleaved: bool
    indexer_norm_in_fp32: bool = False
    layers_back: int = 0

    @property
    def fits_transformer_engine(self) -> bool:
        return False

    def costs(self, hf: Any, tp: int = 1) -> AttentionCosts:
        dense, heads = super().costs(hf, tp), hf.num_attention_heads
        pair = heads * (2 * hf.kv_lora_rank + hf.qk_rope_head_dim)  # each head attends to the latents themselves
        chosen = 2 * hf.index_topk  # in int32
        saved = (pair + heads * (hf.qk_head_dim + hf.v_head_dim)) // tp + chosen
        costs = dense._replace(pair=pair, most_keys=hf.index_topk, saved=saved, gathered=dense.cached)
        if self.layers_back:
            return costs
        scan = hf.index_n_heads * hf.index_head_dim
        indexer = hf.q_lora_rank * scan + hf.hidden_size * (hf.index_head_dim + hf.index_n_heads)
        return costs._replace(token=costs.token + indexer, scan=scan, cached=costs.cached + hf.index_head_dim)

    def divided_by_tp(self, hf: Any, tp: int) -> dict[str, int]:
        return super().divided_by_tp(hf, tp) | {"entries in the latent of its keys": hf.kv_lora_rank}

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        names = _INDEXER.items()
        indexer = [WeightRule(f"self_attention.indexer.{ours}", [f"self_attn.indexer.{name}"]) for ours, name in names]
        return [*super().weight_rules(hf), *indexer]
