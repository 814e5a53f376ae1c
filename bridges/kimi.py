"""Kimi K2, which is DeepSeek-V3 under another `model_type`, and K2.5 and K2.6, which add a vision tower to it."""

from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import read_json
from megatron_rl.bridges.deepseek_v3 import DeepSeekV3
from megatron_rl.bridges.form import Form
from megatron_rl.errors import InputError


class KimiK2(DeepSeekV3):
    model_type = "kimi_k2"
    bridge = "deepseek_v3"

    @classmethod
    def read_config(cls, folder: Path) -> Any:
        """transformers does not know this type. The code that comes with the model is DeepSeek-V3's."""
        from transformers import DeepseekV3Config

        options = read_json(folder / "config.json") | {"model_type": DeepseekV3Config.model_type}
        options.pop("auto_map", None)
        return DeepseekV3Config.from_dict(options)


class KimiK25(DeepSeekV3):
    model_type = "kimi_k25"
    architecture = "KimiK25ForConditionalGeneration"  # as published, and the only spelling that SGLang knows
    bridge = "deepseek_v3"
    form = Form(
        body="language_model.model.",
        modules="model.language_model.",
        output_layer="language_model.lm_head.weight",
        towers=("vision_tower", "mm_projector"),
    )

    def __init__(self, hf_config: Any) -> None:
        super().__init__(hf_config)
        if type(self.hf).model_type != "deepseek_v3":
            raise InputError(
                f"kimi_k25 with text_config.model_type={self.hf.model_type!r} is not supported "
                "(supported: 'kimi_k2', 'deepseek_v3')."
            )
        self.hf.model_type = "deepseek_v3"  # some releases of transformers leave it as config.json has it
