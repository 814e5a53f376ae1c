"""Between an adapter in peft's format and the factors that lie beside a model's linear layers.

Where Megatron fuses several matrices, their A factors are stacked, and their B factors form a block diagonal.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from megatron_rl.bridges.fusion import cut, placements, whole_shapes
from megatron_rl.bridges.peft_targets import PeftTargets, Target
from megatron_rl.bridges.pieces import Factor, Piece
from megatron_rl.bridges.rule_table import RuleTable
from megatron_rl.bridges.rules import WeightRule


class PeftFormat:
    def __init__(self, peft: PeftTargets, rules: RuleTable) -> None:
        self.peft, self._aliases = peft, dict[tuple[str, int | None], str]()
        for name, target in peft.targets.items():
            rule, layer = rules.of_tensor(name)
            if rule.aliases and rule.per_expert == bool(target.experts):
                self._aliases[rule.name, layer] = name

    def target_names(self, piece: Piece) -> list[str]:
        """Return peft's names for the matrices of a linear layer, given its weight or one of its factors."""
        alias = self._aliases.get((piece.rule.name, piece.layer))
        return [alias] if alias else [] if piece.rule.per_expert or not piece.rule.lora else piece.hf_names

    def targets(self, piece: Piece) -> list[Target | None]:
        return [self.peft.targets.get(name) for name in self.target_names(piece)]

    def by_layer(self, factors: Iterable[Piece]) -> dict[str, list[Target | None]]:
        """Return the targets by the Megatron name of each adapted layer."""
        return {piece.name.removesuffix(".lora.a"): self.targets(piece) for piece in factors if piece.factor == "a"}

    def start(self, weight: Piece, saved: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return this rank's parts of A and B, for a piece of a weight."""
        factors = {target: self.peft.start(target, weight.expert, saved) for target in self.targets(weight) if target}
        a, b = torch.cat([a for a, _ in factors.values()]), self._diagonal(weight, lambda target: factors[target][1])
        return cut(weight, {"a": a}) if weight.dim == 1 else a, b

    def scales(self, weight: Piece) -> Tensor:
        """Return what B is multiplied by: each matrix's scale, and 0 off the diagonal."""
        if weight.layer is None:  # one number, since B is as long as the vocabulary
            return torch.tensor(self.peft.targets[self.target_names(weight)[0]].scale)
        return self._diagonal(weight, lambda target: torch.full((target.outputs, target.rank), target.scale))

    def _diagonal(self, weight: Piece, block: Callable[[Target], Tensor]) -> Tensor:
        targets = self.targets(weight)
        shapes = zip(targets, whole_shapes(weight, len(targets)), strict=True)
        whole = torch.block_diag(*(block(t).float() if t else torch.zeros(shape[0], 0) for t, shape in shapes))
        return cut(weight, {"b": whole}) if weight.dim == 0 else whole

    def unit(self, piece: Piece) -> str:
        return piece.name

    def to_hf(self, parts: Mapping[Piece, Tensor]) -> dict[str, Tensor]:
        """Join all the pieces of some factors into new tensors under peft's names."""
        found: dict[str, list[Tensor]] = defaultdict(list)
        wholes: dict[tuple[str, int | None], tuple[Piece, Tensor]] = {}
        for piece in sorted(parts, key=lambda piece: piece.expert or 0):
            if (piece.name, piece.expert) not in wholes:
                wholes[piece.name, piece.expert] = piece, parts[piece].new_empty(whole_shapes(piece, 1)[0])
            for placement in placements(piece, [piece.name]):
                placement.copy(parts[piece], {piece.name: wholes[piece.name, piece.expert][1]})
        for piece, whole in wholes.values():
            targets, start = self.targets(piece), 0
            matrices = whole.split([shape[0] for shape in whole_shapes(piece, len(targets))])
            for at, target in enumerate(targets):
                if target:
                    (a, b), ranks = target.shapes(), slice(start, start := start + target.rank)
                    key, factor = (a, whole[ranks]) if piece.factor == "a" else (b, matrices[at][:, ranks])
                    found[key].append(factor.T if target.is_embedding else factor)
        return {
            key: torch.cat(experts) if ".lora_A." in key else torch.stack(experts, 2).flatten(1).contiguous()
            for key, experts in found.items()
        }


class WholeFactors:
    """For transformers' own modules, whose matrices are peft's targets. A factor's first axis is the experts."""

    def __init__(self, peft: PeftTargets) -> None:
        self.peft = peft

    def start(self, name: str, saved: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        target = self.peft.targets[name]
        a, b = zip(*(self.peft.start(target, at, saved) for at in range(max(target.experts, 1))), strict=True)
        return torch.stack(a), torch.stack(b)

    def pieces(self, name: str, dtype: torch.dtype) -> list[Piece]:
        target, rule = self.peft.targets[name], WeightRule(name, [name])
        shapes: dict[Factor, tuple[int, int]] = {"a": (target.rank, target.inputs), "b": (target.outputs, target.rank)}
        return [
            Piece(
                f"{name}.lora.{factor}", None, None, 0, 1, (max(target.experts, 1), *shape), dtype, rule, factor=factor
            )
            for factor, shape in shapes.items()
        ]

    def by_layer(self, factors: Iterable[Piece]) -> dict[str, list[Target | None]]:
        return {piece.rule.name: [self.peft.targets[piece.rule.name]] for piece in factors}

    def unit(self, piece: Piece) -> str:
        return piece.name

    def to_hf(self, parts: Mapping[Piece, Tensor]) -> dict[str, Tensor]:
        tensors = {}
        for piece, part in parts.items():
            a, b = (target := self.peft.targets[piece.rule.name]).shapes()
            key, factor = (a, part.flatten(0, 1)) if piece.factor == "a" else (b, part.permute(1, 2, 0).flatten(1))
            tensors[key] = (factor.T if target.is_embedding else factor).clone(memory_format=torch.contiguous_format)
        return tensors


FactorFormat = PeftFormat | WholeFactors
