"""DeepSeek-V3.2: V3 with an indexer in every layer, which chooses the keys that each query attends to."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.bridges.deepseek_v3 import DeepSeekV3
from megatron_rl.bridges.form import Form
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.reader import Stored, is_in_fp32
from megatron_rl.bridges.specs.sparse import SparseSpec


class DeepSeekV32(DeepSeekV3):
    model_type = "deepseek_v32"
    architecture = "DeepseekV32ForCausalLM"
    bridge = "deepseek_v3"
    form = Form(frozen=("indexer",))
    _norm_in_fp32 = False

    def fit_to(self, stored: Mapping[str, Stored]) -> None:
        super().fit_to(stored)
        self._norm_in_fp32 = is_in_fp32(stored, ".indexer.k_norm.weight")

    @property
    def sparse_layers(self) -> list[bool]:
        return [kind == "sparse" for kind in self.hf.mlp_layer_types]

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self._attention(index), "experts" if self.sparse_layers[index] else "dense")

    def _attention(self, index: int) -> SparseSpec:
        return SparseSpec(interleaved=True, indexer_interleaved=False, indexer_norm_in_fp32=self._norm_in_fp32)

    def supported(self) -> dict[str, tuple[Any, ...]]:
        limits = {"layer_types": (["indexed_attention"] * self.hf.num_hidden_layers,), "rope_interleave": (None, True)}
        return super().supported() | limits | self._indexer_limits()

    def _indexer_limits(self) -> dict[str, tuple[Any, ...]]:
        """SGLang would follow these options, which transformers ignores."""
        return {
            "indexer_rope_interleave": (None, False),
            "indexer_types": (None, ["full"] * self.hf.num_hidden_layers),
            "index_topk_freq": (None, 1),
            "index_topk_pattern": (None,),
        }
