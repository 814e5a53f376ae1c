"""Mistral, which is Llama with a sliding window."""

from megatron_rl.bridges.windows import WindowedFamily


class Mistral(WindowedFamily):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    bridge = "llama"

    @property
    def follows_layer_types(self) -> bool:
        """transformers reads a Mistral config that has `layer_types` as Ministral's."""
        return self.hf.model_type == "ministral"
