"""Any causal language model that transformers has, described by its own modules. The FSDP backend trains these."""

import copy
from functools import cached_property
from typing import Any

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.places import meta_model
from megatron_rl.errors import InputError


class AutoFamily(Family):
    """It has no layer specs and no weight rules. Its experts count as weights like any other, so it has no routes.

    Attributes:
        hf: The config of the language model, which in a multimodal model is a part of `whole_config`.
        model: transformers' model, without memory.
    """

    def __init__(self, hf_config: Any) -> None:
        self._whole = hf_config
        try:
            self.model = model = meta_model(hf_config)
        except (ValueError, ImportError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"transformers cannot build a {hf_config.model_type} language model: {reason}") from error
        if hf_config.is_encoder_decoder or model.get_output_embeddings() is None:
            raise InputError(f"{type(model).__name__} is no decoder-only language model with one output layer.")
        text = copy.deepcopy(hf_config.get_text_config(decoder=True))
        text.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        text.architectures = hf_config.architectures
        super().__init__(text)
        vars(self).update(model_type=hf_config.model_type, architecture=type(model).__name__)

    @property
    def whole_config(self) -> Any:
        return self._whole

    @property
    def critic_architecture(self) -> str:
        return type(self._whole).__name__.removesuffix("Config") + "ForTokenClassification"

    @property
    def head_width(self) -> int:
        return self.model.get_output_embeddings().weight.shape[1]

    @property
    def shares_prefixes(self) -> bool:
        """Only a worker's probe can show that it does, so a caller must leave room for every token."""
        return False

    @property
    def attention_width(self) -> int:
        return 2 * self.hf.hidden_size

    @property
    def active_parameters(self) -> int:
        """Of stacked experts, only the chosen ones count."""
        outside = {self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight}
        top_k, total = self.options.get("num_experts_per_tok"), 0
        for name, weight in self.model.named_parameters():
            if weight not in outside and self.is_trained(name):
                is_stacked = isinstance(top_k, int) and weight.ndim == 3 and ".experts." in name
                total += weight[0].numel() * top_k if is_stacked else weight.numel()
        return total

    def is_trained(self, name: str) -> bool:
        """Of a multimodal model's parameters, only those of the language model are."""
        return self._whole.get_text_config(decoder=True) is self._whole or name.startswith(self._text_modules)

    @cached_property
    def _text_modules(self) -> tuple[str, ...]:
        own = self.model.get_decoder(), self.model.get_input_embeddings(), self.model.get_output_embeddings()
        return tuple(name and f"{name}." for name, module in self.model.named_modules() if module in own)

    def stays_fp32(self, name: str) -> bool:
        """Whether transformers keeps this parameter or buffer in fp32 in a bf16 model, as it does some routers."""
        return any(part in name for part in self.model._keep_in_fp32_modules_strict or ())
