"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list that says which of them have experts."""

from typing import Any

from megatron_rl.bridges.deepseek_v3 import DeepSeekV3


class GLM4MoELite(DeepSeekV3):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    bridge = "deepseek_v3"

    def __init__(self, hf_config: Any) -> None:
        super().__init__(hf_config)
        # mbridge needs this option, which transformers does not. `megatron_options` replaces what mbridge makes of it.
        vars(hf_config).setdefault("first_k_dense_replace", [*self.sparse_layers, True].index(True))

    @property
    def head_dim(self) -> int:
        return self.hf.qk_rope_head_dim

    @property
    def sparse_layers(self) -> list[bool]:
        return [kind == "sparse" for kind in self.hf.mlp_layer_types]
