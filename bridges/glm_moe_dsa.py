"""GLM-5: DeepSeek-V3.2 with another RoPE in the indexer. From GLM-5.2 on, most layers reuse an earlier one's choice."""

from dataclasses import replace
from typing import Any

from megatron_rl.bridges.deepseek_v32 import DeepSeekV32
from megatron_rl.bridges.specs.sparse import SparseSpec


class GLMMoEDSA(DeepSeekV32):
    model_type = "glm_moe_dsa"
    architecture = "GlmMoeDsaForCausalLM"

    def _attention(self, index: int) -> SparseSpec:
        layers_back = self.hf.indexer_types[index::-1].index("full")
        return replace(super()._attention(index), indexer_interleaved=True, layers_back=layers_back)

    def _indexer_limits(self) -> dict[str, tuple[Any, ...]]:
        # The first layer has no earlier choice to reuse.
        shared = {index for index, kind in enumerate(self.hf.indexer_types) if index and kind == "shared"}
        kinds = ["shared" if index in shared else "full" for index in range(self.hf.num_hidden_layers)]
        return {"indexer_rope_interleave": (None, True), "indexer_types": (kinds,)}
