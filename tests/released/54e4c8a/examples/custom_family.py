"""A model family of your own. Import this file, or give the trainer `families: [examples.custom_family:Mistral]`."""

from typing import Any

from megatron_rl.bridges import Family, register_family


@register_family
class Mistral(Family):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    bridge = "llama"  # whose weights have the same names

    def supported(self) -> dict[str, tuple[Any, ...]]:
        return super().supported() | {"sliding_window": (None,)}
