"""Count a model's parameters, layer by layer and by how the ranks divide them.

The shapes come from a transformers model that has no weights, so biases, norms and a user's own family are counted.
The family's weight rules say how the ranks divide each.
"""

from collections import Counter
from typing import Any, NamedTuple

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.layout import chunk_layers
from megatron_rl.bridges.peft_targets import PeftTargets, Target
from megatron_rl.bridges.places import meta_model
from megatron_rl.bridges.rule_table import RuleTable
from megatron_rl.bridges.served_sizes import ServedSizes
from megatron_rl.config import ParallelConfig


class Share(NamedTuple):
    """The parameters on one rank. The experts' have other copies than the rest, so the optimizer shards them apart."""

    dense: int
    experts: int

    @property
    def total(self) -> int:
        return self.dense + self.experts


# Keyed by whether they are an expert's, and whether (expert) TP splits them.
Layer = Counter[tuple[bool, bool]]


class Parameters:
    """Attributes:
    total: Of the base model, without any towers or multi-token-prediction layers, which are not trained.
    active: Those that one token passes through, with the vocabulary.
    """

    def __init__(self, family: Family, lora: dict[str, Any] | str | None = None) -> None:
        self.family, rules, model = family, RuleTable(family), meta_model(family.whole_config)
        self._base, self._frozen, self._adapter, self._scales = (
            [Layer() for _ in family.sparse_layers] for _ in range(4)
        )
        held = {name: one for name, one in model.named_parameters() if not family.form.is_outside(name)}
        heights: Counter[tuple[str, int]] = Counter()
        for name, parameter in held.items():
            rule, layer = rules.of_tensor(name)
            if layer is not None:
                heights[rule.name, layer] += len(parameter)
                self._base[layer][rule.per_expert, rule.dim is not None] += parameter.numel()
                if set(name.split(".")) & set(family.form.frozen):
                    self._frozen[layer][rule.per_expert, rule.dim is not None] += parameter.numel()
        self._ends: dict[str, Target] = {}
        for name, target in ({} if lora is None else PeftTargets(lora, family).targets).items():
            rule, layer = rules.of_tensor(name)
            if layer is None:
                self._ends[rule.place] = target
                continue
            # Where Megatron fuses matrices, their B factors form one block diagonal, whose zeros are stored too.
            b = target.rank * (target.outputs if rule.per_expert else heights[rule.name, layer])
            copies = max(target.experts, 1)
            self._adapter[layer][rule.per_expert, rule.dim == 1] += copies * target.rank * target.inputs
            self._adapter[layer][rule.per_expert, rule.dim == 0] += copies * b
            self._scales[layer][rule.per_expert, rule.dim == 0] += b
        self.served = ServedSizes(family, held.items())
        self.total = sum(parameter.numel() for parameter in held.values())
        routed = sum(layer[True, True] for layer in self._base)
        self.active = self.total - routed + routed * family.top_k // (family.experts or 1)

    def layers(self, parallel: ParallelConfig, stage: int) -> list[LayerSpec]:
        return [self.family.layer_specs[number] for number in self._numbers(parallel, stage)]

    def _numbers(self, parallel: ParallelConfig, stage: int) -> list[int]:
        counts = chunk_layers(self.family, parallel.pp * parallel.vpp)
        chunks = [chunk for chunk, count in enumerate(counts) for _ in range(count)]
        return [layer for layer, chunk in enumerate(chunks) if chunk % parallel.pp == stage]

    def vocabulary(self, parallel: ParallelConfig) -> int:
        """A rank's part of the embedding, or of the output layer."""
        return -(-self.family.hf.vocab_size // parallel.tp) * self.family.hf.hidden_size

    def base(self, parallel: ParallelConfig, stage: int, head: str = "lm") -> Share:
        hf, share = self.family.hf, self._share(self._base, parallel, stage)
        ends = self.vocabulary(parallel) if stage == 0 else 0
        if stage == parallel.pp - 1:
            reused = hf.tie_word_embeddings and parallel.pp == 1 and not self._ends
            output = hf.hidden_size + 1 if head == "value" else 0 if reused else self.vocabulary(parallel)
            ends += hf.hidden_size + output
        return share._replace(dense=share.dense + ends)

    def trained(self, parallel: ParallelConfig, stage: int, head: str) -> Share:
        """Without an adapter."""
        base, frozen = self.base(parallel, stage, head), self._share(self._frozen, parallel, stage)
        return Share(base.dense - frozen.dense, base.experts - frozen.experts)

    def adapter(self, parallel: ParallelConfig, stage: int) -> Share:
        share, dense = self._share(self._adapter, parallel, stage), 0
        for place, target in self._ends.items():
            if stage == (0 if place == "embedding" else parallel.pp - 1):
                dense += target.rank * (target.inputs + -(-target.outputs // parallel.tp))
        return share._replace(dense=share.dense + dense)

    def adapter_scales(self, parallel: ParallelConfig, stage: int) -> int:
        """The fp32 entries that multiply the B factors. A layer's experts share theirs."""
        return self._share(self._scales, parallel.model_copy(update={"ep": 1}), stage).total

    def _share(self, layers: list[Layer], parallel: ParallelConfig, stage: int) -> Share:
        held: Layer = Counter()
        for layer in self._numbers(parallel, stage):
            held.update(layers[layer])
        return Share(
            dense=held[False, False] + held[False, True] // parallel.tp,
            experts=(held[True, False] + held[True, True] // parallel.etp) // parallel.ep,
        )
