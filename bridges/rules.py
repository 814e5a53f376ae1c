"""What loading, export, checkpoints, LoRA and `plan` know about a weight, and the rules that all families share."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from megatron_rl.bridges.names import EMBEDDING, HF_EMBEDDING, HF_OUTPUT_LAYER, OUTPUT_LAYER, VALUE_HEAD


class WeightRule(NamedTuple):
    """Attributes:
    name: The end of its Megatron name. A routed expert's starts with `mlp.experts.`.
    hf_names: The checkpoint's tensors: one for each of `parts`, or one that has the parts one above the other. In a
        layer they are names within the layer. An expert's may hold `{expert_id}`; without it the experts are stacked.
    dim: Along which TP, or for an expert's weight expert TP, divides it. None if each rank has a copy.
    parts: The relative heights of the matrices that Megatron fuses in it. Several need `dim=0`.
    groups: The parts are interleaved in this many groups. By default there is a group for each rank.
    rows: Its height in the checkpoint, if the ranks pad it.
    lora: What LoRA adapts it as, if it can: a linear layer, a router, or a shared expert's gate.
    bucket_mate: The `name` of a weight of the same layer that must reach a server in the same bucket.
    aliases: Its other names within a MoE block, in transformers' own modules and so in peft.
    layers: The layers that it applies to, if not all.
    transposed: Whether the checkpoint holds the matrix as `[inputs, outputs]`.
    body: What the layers' names start with in the checkpoint. `RuleTable` sets it from the family's `Form`.
    """

    name: str
    hf_names: Sequence[str]
    dim: int | None = None
    parts: Sequence[int] = (1,)
    groups: int | None = None
    rows: int | None = None
    lora: Literal["linear", "router", "gate"] | None = None
    bucket_mate: str | None = None
    aliases: Sequence[str] = ()
    place: Literal["embedding", "layer", "final_norm", "head"] = "layer"
    layers: Sequence[int] | None = None
    transposed: bool = False
    body: str = "model."

    def applies_to(self, layer: int | None) -> bool:
        return self.layers is None or layer is None or layer in self.layers

    @property
    def per_expert(self) -> bool:
        return self.name.startswith("mlp.experts.")

    @property
    def is_stacked(self) -> bool:
        """Whether `save_pretrained` writes all of a layer's experts in one tensor."""
        return self.per_expert and "{expert_id}" not in self.hf_names[0]

    def tensors(self, layer: int | None, expert: int | None = None) -> list[str]:
        """Return the full names of the checkpoint's tensors."""
        start = "" if layer is None else f"{self.body}layers.{layer}."
        return [start + name.format(expert_id=expert) for name in self.hf_names]


def common_rules(vocab_size: int) -> list[WeightRule]:
    return [
        WeightRule(EMBEDDING, [HF_EMBEDDING], dim=0, rows=vocab_size, lora="linear", place="embedding"),
        WeightRule("input_layernorm.weight", ["input_layernorm.weight"]),
        WeightRule("pre_mlp_layernorm.weight", ["post_attention_layernorm.weight"]),
        WeightRule("decoder.final_layernorm.weight", ["model.norm.weight"], place="final_norm"),
        WeightRule(OUTPUT_LAYER, [HF_OUTPUT_LAYER], dim=0, rows=vocab_size, lora="linear", place="head"),
        *(WeightRule(name, [name], place="head") for name in VALUE_HEAD),
    ]


def renamed(rules: list[WeightRule], names: Mapping[str, list[str]]) -> list[WeightRule]:
    """Apply a family's `weight_names`. One that fits no rule is for a further weight, which every rank has whole."""
    keys = [next((key for key in names if rule.place == "layer" and key in f".{rule.name}"), None) for rule in rules]
    kept = [rule._replace(hf_names=names[key]) if key else rule for rule, key in zip(rules, keys, strict=True)]
    return [*(WeightRule(key.lstrip("."), names[key]) for key in names if key not in keys), *kept]
