"""The dense Qwen2, Qwen2.5 and Qwen3 models."""

from megatron_rl.bridges.windows import WindowedFamily


class Qwen2(WindowedFamily):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"


class Qwen3(WindowedFamily):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
