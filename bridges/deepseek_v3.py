"""DeepSeek-V3 and R1, with multi-head latent attention. Their `head_dim` is only the rotated part of a head."""

import math
from typing import Any

from megatron_rl.bridges.sigmoid_moe import SigmoidMoE


class DeepSeekV3(SigmoidMoE):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"

    def supported(self) -> dict[str, tuple[Any, ...]]:
        return super().supported() | {"num_key_value_heads": (self.hf.num_attention_heads,)}

    def megatron_options(self) -> dict[str, Any]:
        return super().megatron_options() | {"softmax_scale": self._softmax_scale(), "mtp_num_layers": None}

    def _softmax_scale(self) -> float:
        """With `mscale_all_dim`, YaRN scales the whole of each query and key, and not only their rotated parts."""
        rope, scale = self.hf.rope_parameters, self.hf.qk_head_dim**-0.5
        if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
            return scale
        magnitude = 1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
        return scale * magnitude * magnitude
