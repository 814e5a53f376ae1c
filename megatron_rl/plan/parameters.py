"""Count a model's parameters, layer by layer and by how the ranks divide them.

The shapes come from a transformers model that has no weights, so biases, norms and a user's own family are counted.
"""

import copy
import re
from collections import Counter
from typing import Any, NamedTuple

import torch

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layout import split_layers
from megatron_rl.bridges.names import HF_EMBEDDING, HF_OUTPUT_LAYER
from megatron_rl.bridges.peft_targets import PeftTargets, Target
from megatron_rl.config import ParallelConfig
from megatron_rl.errors import InputError

_LAYER = re.compile(r"layers?[. ](\d+)")
_BY_ROWS = re.compile(r"\b(q|k|v|q_b|kv_b|gate|up|gate_up)_proj\b")
_BY_COLUMNS = re.compile(r"\b(o|down)_proj(\.weight)?$")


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
    total: Of the base model, without any multi-token-prediction layers, which are not trained.
    active: Those that one token passes through, with the vocabulary.
    """

    def __init__(self, family: Family, lora: dict[str, Any] | str | None = None) -> None:
        from transformers import AutoModelForCausalLM

        self.family = family
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(family.hf))
        self._base: list[Layer] = [Counter() for _ in family.sparse_layers]
        heights: Counter[str] = Counter()
        for name, parameter in model.named_parameters():
            heights[_fused_name(name)] += len(parameter)
            if layer := _LAYER.search(name):
                expert = parameter.ndim == 3
                split = expert or bool(_BY_ROWS.search(name) or _BY_COLUMNS.search(name))
                self._base[int(layer[1])][expert, split] += parameter.numel()
        targets = {} if lora is None else dict(PeftTargets(lora, family).targets)
        self._ends = [targets.pop(name, None) for name in (HF_EMBEDDING, HF_OUTPUT_LAYER)]
        self._adapter, self._scales = _adapter_layers(targets, family, heights)
        self.total = sum(parameter.numel() for parameter in model.parameters())
        routed = sum(layer[True, True] for layer in self._base)
        self.active = self.total - routed + routed * family.top_k // (family.experts or 1)

    def layers(self, parallel: ParallelConfig, stage: int) -> list[bool]:
        """Return whether each of a pipeline stage's layers has experts."""
        return [(True, True) in self._base[number] for number in self._numbers(parallel, stage)]

    def _numbers(self, parallel: ParallelConfig, stage: int) -> list[int]:
        counts = split_layers(len(self._base), parallel.pp * parallel.vpp)
        chunks = [chunk for chunk, count in enumerate(counts) for _ in range(count)]
        return [layer for layer, chunk in enumerate(chunks) if chunk % parallel.pp == stage]

    def vocabulary(self, parallel: ParallelConfig) -> int:
        """A rank's part of the embedding, or of the output layer."""
        return -(-self.family.hf.vocab_size // parallel.tp) * self.family.hf.hidden_size

    def base(self, parallel: ParallelConfig, stage: int, head: str = "lm") -> Share:
        hf, share = self.family.hf, self._share(self._base, parallel, stage)
        ends = self.vocabulary(parallel) if stage == 0 else 0
        if stage == parallel.pp - 1:
            reused = hf.tie_word_embeddings and parallel.pp == 1 and not any(self._ends)
            output = hf.hidden_size + 1 if head == "value" else 0 if reused else self.vocabulary(parallel)
            ends += hf.hidden_size + output
        return share._replace(dense=share.dense + ends)

    def adapter(self, parallel: ParallelConfig, stage: int) -> Share:
        share, dense = self._share(self._adapter, parallel, stage), 0
        for target, place in zip(self._ends, (0, parallel.pp - 1), strict=True):
            if target and place == stage:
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


def _fused_name(name: str) -> str:
    return re.sub(r"\bup_proj\b", "gate_proj", re.sub(r"\b[kv]_proj\b", "q_proj", name))


def _adapter_layers(
    targets: dict[str, Target], family: Family, heights: Counter[str]
) -> tuple[list[Layer], list[Layer]]:
    """Where Megatron fuses matrices, their B factors form one block diagonal, whose zeros are stored too."""
    factors: list[Layer] = [Counter() for _ in family.sparse_layers]
    scales = copy.deepcopy(factors)
    for name, target in targets.items():
        if not (match := _LAYER.search(name)):
            raise InputError(f"LoRA is supported on linear layers, experts and the embedding, but {name} is a target.")
        layer, expert, copies = int(match[1]), bool(target.experts), max(target.experts, 1)
        b = target.rank * (target.outputs if expert else heights[_fused_name(name)])
        factors[layer][expert, bool(_BY_COLUMNS.search(name))] += copies * target.rank * target.inputs
        factors[layer][expert, bool(_BY_ROWS.search(name))] += copies * b
        scales[layer][expert, bool(_BY_ROWS.search(name))] += b
    return factors, scales
