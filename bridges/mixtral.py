"""Mixtral."""

from megatron_rl.bridges.family import MoEFamily
from megatron_rl.bridges.windows import WindowedFamily


class Mixtral(WindowedFamily, MoEFamily):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"

    @property
    def follows_layer_types(self) -> bool:
        return False

    @property
    def expert_width(self) -> int:
        return self.hf.intermediate_size
