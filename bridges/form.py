"""Where a language model lies in its checkpoint and in transformers' modules, and what else they hold."""

import re
from dataclasses import dataclass
from functools import cached_property

from megatron_rl.bridges.names import HF_OUTPUT_LAYER
from megatron_rl.bridges.rules import WeightRule


@dataclass(frozen=True)
class Form:
    """A family's rules name the weights as a Llama checkpoint does, and its form moves them.

    Attributes:
        body: What the names of the embedding, the layers and the final norm start with, in a saved model.
        modules: What they start with in transformers' model, and so in an adapter.
        embedding: The embedding's name after either start.
        norm: The final norm's name after either start.
        output_layer: The full name of the output layer's weight in a saved model.
        towers: The modules that read images or sound. They are not trained, and a saved model keeps their tensors.
        predictors: Multi-token-prediction modules with names of their own. They are kept in the same way.
        frozen: Modules within a layer that get no gradient, and so no adapter.
    """

    body: str = "model."
    modules: str = "model."
    embedding: str = "embed_tokens"
    norm: str = "norm"
    output_layer: str = HF_OUTPUT_LAYER
    towers: tuple[str, ...] = ()
    predictors: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()

    @property
    def embedding_weight(self) -> str:
        return f"{self.body}{self.embedding}.weight"

    def place(self, rule: WeightRule) -> WeightRule:
        """Return the rule with the names that it has in this form."""
        moved = {
            "model.embed_tokens.weight": self.embedding_weight,
            "model.norm.weight": f"{self.body}{self.norm}.weight",
            HF_OUTPUT_LAYER: self.output_layer,
        }
        names = rule.hf_names if rule.place == "layer" else [moved.get(name, name) for name in rule.hf_names]
        return rule._replace(hf_names=names, body=self.body)

    def from_modules(self, name: str) -> str:
        """Give a parameter of transformers' model the start that it has in a saved model."""
        if name == HF_OUTPUT_LAYER:
            return self.output_layer
        return self.body + name.removeprefix(self.modules) if name.startswith(self.modules) else name

    def respell(self, name: str) -> str:
        """Give a tensor the start that it has in a saved model, from any that a class of the family saves."""
        name = re.sub(r"^model\.(?=(lm_head|score)\.)", "", self._any_body.sub(self.body, name))
        if name.startswith(misnamed := f"{self.body}blocks."):  # as transformers saves Kimi K2.5
            return f"{self.body}layers.{name.removeprefix(misnamed)}"
        return self.output_layer if name == HF_OUTPUT_LAYER else name

    def in_layer(self, name: str) -> tuple[int, str] | None:
        """Split a saved model's name into a layer and the name within that layer."""
        match = re.fullmatch(rf"{re.escape(self.body)}layers\.(\d+)\.(.+)", name)
        return (int(match[1]), match[2]) if match else None

    def is_outside(self, name: str) -> bool:
        """Whether a tensor or a module belongs to a tower or a predictor."""
        return name.removeprefix("model.").partition(".")[0] in (*self.towers, *self.predictors)

    @cached_property
    def _any_body(self) -> re.Pattern[str]:
        starts = ["", "model.", "model.model.", self.body, self.modules]
        starts += ["model.language_model.", "language_model."]  # as in a multimodal class, and in its base class
        inner = f"{self.embedding}|layers|{self.norm}"
        return re.compile(rf"^({'|'.join(map(re.escape, starts))})(?=({inner})\.)")
