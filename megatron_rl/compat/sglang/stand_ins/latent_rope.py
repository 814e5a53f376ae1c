"""MLA's RoPE. On a CPU, SGLang builds only the YaRN that its compiled kernel has, so this builds a GPU's modules."""

from typing import Any


def install() -> None:
    from sglang.srt.layers.rotary_embedding import factory

    def as_on_a_gpu(*options: Any) -> Any:
        return factory.get_rope(*options[:-1])  # the last is the device

    factory.get_rope_cpu = as_on_a_gpu
