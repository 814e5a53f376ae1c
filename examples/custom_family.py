"""A model family of your own. Import this file, or give the trainer `families: [examples.custom_family:SeedOss]`."""

from typing import Any

from megatron_rl.bridges import Family, register_family


@register_family
class SeedOss(Family):
    model_type = "seed_oss"
    architecture = "SeedOssForCausalLM"
    bridge = "qwen2"  # which also has biases on the query, the key and the value

    def supported(self) -> dict[str, tuple[Any, ...]]:
        return super().supported() | {"attention_bias": (True,), "attention_out_bias": (False,)}
