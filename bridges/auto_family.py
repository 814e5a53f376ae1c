"""Any causal language model that transformers has, described by its own modules. The FSDP backend trains these."""

import copy
from functools import cached_property
from typing import Any

from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.places import meta_model
from megatron_rl.errors import InputError

_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k")  # families differ in the name


class AutoFamily(Family):
    """It has no layer specs and no weight rules. Its experts count as weights like any other, so it has no routes.

    Attributes:
        hf: The config of the language model, which in a multimodal model is a part of `whole_config`.
        model: transformers' model, without memory.
    """

    def __init__(self, hf_config: Any) -> None:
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
        self._config = hf_config
        vars(self).update(model_type=hf_config.model_type, architecture=type(model).__name__)

    @property
    def critic_architecture(self) -> str:
        return type(self._config).__name__.removesuffix("Config") + "ForTokenClassification"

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
        outside = {self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight}
        named = [
            (name, one) for name, one in self.model.named_parameters() if one not in outside and self.is_trained(name)
        ]
        return sum(
            self.uses(name, one) * one[0].numel() if _is_stacked(name, one) else one.numel() for name, one in named
        )

    def uses(self, name: str, weight: Tensor) -> int:
        """Return how many of a parameter's matrices one token passes through."""
        if not _is_stacked(name, weight):
            return 1
        given = (getattr(self.hf, option, None) for option in _TOP_K)
        return next((top_k for top_k in given if isinstance(top_k, int)), len(weight))

    def is_trained(self, name: str) -> bool:
        """Of a multimodal model's parameters, only those of the language model are."""
        return self._config.get_text_config(decoder=True) is self._config or name.startswith(self._text_modules)

    @cached_property
    def _text_modules(self) -> tuple[str, ...]:
        own = self.model.get_decoder(), self.model.get_input_embeddings(), self.model.get_output_embeddings()
        return tuple(name and f"{name}." for name, module in self.model.named_modules() if module in own)

    def stays_fp32(self, name: str) -> bool:
        """Whether this parameter or buffer is in fp32 in a bf16 model, as transformers keeps some routers."""
        return is_router_bias(name) or any(part in name for part in self.model._keep_in_fp32_modules_strict or ())

    def scales_scores(self, name: str) -> bool:
        """Whether this is the weight of a keys' norm to which the attention leaves its scale, as in Gemma 4."""
        attention, is_key_norm, _ = name.rpartition(".k_norm.weight")
        return bool(is_key_norm) and getattr(self.model.get_submodule(attention), "scaling", None) == 1

    def is_whole(self, name: str, weight: Tensor) -> bool:
        """Whether every rank holds all of this parameter. FSDP cuts no scalar, and gathers in one dtype."""
        return not weight.ndim or self.stays_fp32(name)


def is_router_bias(name: str) -> bool:
    """Rounding it would choose other experts. SGLang keeps it in fp32, and transformers does not in every model."""
    return name.endswith(".e_score_correction_bias")


def is_exempt_from_decay(name: str) -> bool:
    """The biases of stacked experts are matrices. An indexer gets no gradient, so decay would only wear it away."""
    return name.endswith("bias") or ".indexer." in name


def _is_stacked(name: str, weight: Tensor) -> bool:
    return weight.ndim == 3 and "experts." in name
