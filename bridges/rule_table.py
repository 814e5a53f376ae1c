"""Find a weight's rule from its name in Megatron or in transformers. A weight with no rule is an error."""

import re

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.names import EMBEDDING, OUTPUT_LAYER
from megatron_rl.bridges.pieces import Factor
from megatron_rl.bridges.rules import WeightRule
from megatron_rl.errors import InputError

_FUSED_NORMS = {  # Transformer Engine keeps a norm inside the linear layer that follows it
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}


class RuleTable:
    """Of two rules that fit a weight, the later one counts."""

    def __init__(self, family: Family) -> None:
        self._family, self.form = type(family).__name__, family.form
        rules = [family.form.place(rule) for rule in family.weight_rules()]
        self._shared_names = _FUSED_NORMS | ({OUTPUT_LAYER: EMBEDDING} if family.hf.tie_word_embeddings else {})
        self._rules = rules[::-1]
        self.aliases = {alias: rule for rule in rules for alias in rule.aliases}
        self._by_tensor: dict[str, list[WeightRule]] = {}
        for rule in self._rules:
            for name in map(_in_block, rule.hf_names):
                self._by_tensor.setdefault(name, []).append(rule)
        self._by_tensor = {alias: [rule] for alias, rule in self.aliases.items()} | self._by_tensor

    def get(self, name: str, layer: int | None = None) -> WeightRule | None:
        return next((rule for rule in self._rules if _ends_with(name, rule.name) and rule.applies_to(layer)), None)

    def of_parameter(self, name: str, layer: int | None) -> tuple[WeightRule, str, Factor, int | None]:
        """Take a Megatron name, within `layer` if it is in one.

        Returns:
            The rule, the full name that every layer spec shares, which of the weight's LoRA factors it is, and the
            local expert if the parameter is a single expert's.
        """
        name, local = self._shared_names.get(name, name), None
        if match := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(.+)", name):
            name, local = f"mlp.experts.{match[2]}", int(match[1])
        elif match := re.fullmatch(r"(mlp\.experts\..+\.weight)(\d+)", name):
            name, local = match[1], int(match[2])
        module, _, leaf = name.partition(".lora.")
        factor: Factor = "a" if leaf == "a" else "b" if leaf else None
        linear = (rule for rule in self._rules if rule.lora and rule.applies_to(layer))
        adapted = (rule for rule in linear if _ends_with(module, rule.name.rpartition(".")[0]))
        rule = self._checked(next(adapted, None) if factor else self.get(name, layer), name)
        return rule, name if layer is None else f"decoder.layers.{layer}.{name}", factor, local

    def of_tensor(self, name: str) -> tuple[WeightRule, int | None]:
        """Take a full name in a checkpoint or in transformers' model. Return the rule, and the layer if it has one."""
        saved = self.form.respell(name)
        layer, within = self.form.in_layer(saved) or (None, saved)
        known = self._by_tensor.get(_in_block(within), [])
        return self._checked(next((rule for rule in known if rule.applies_to(layer)), None), name), layer

    def _checked(self, rule: WeightRule | None, name: str) -> WeightRule:
        if rule is None:
            raise InputError(f"No rule is known for {name}. Add it to {self._family}.weight_names or weight_rules().")
        if len(rule.hf_names) not in (1, len(rule.parts)) or (len(rule.parts) > 1 and rule.dim != 0):
            raise InputError(
                f"{self._family} has a faulty {rule}. Several parts need dim=0, and one name in hf_names or one each."
            )
        return rule


def _ends_with(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


def _in_block(name: str) -> str:
    """transformers may call a layer's MLP otherwise than the checkpoint does."""
    return re.sub(r"^experts\.\d+\.", "experts.{expert_id}.", re.sub(r"^(mlp|block_sparse_moe|mixer)\.", "", name))
