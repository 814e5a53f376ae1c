"""Between an adapter in peft's format and the factors that lie beside Megatron's linear layers.

Where Megatron fuses several matrices, their A factors are stacked, and their B factors form a block diagonal.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.bridges.convert import Converter
from megatron_rl.bridges.fusion import cut, join, whole_shapes
from megatron_rl.bridges.peft_targets import PeftTargets, Target, expert_target
from megatron_rl.bridges.pieces import Piece


class PeftFormat:
    def __init__(self, peft: PeftTargets, converter: Converter) -> None:
        self.peft, self._converter, self._family = peft, converter, converter.family

    def target_names(self, piece: Piece) -> list[str]:
        """Return peft's names for the matrices of a linear layer, given its weight or one of its factors."""
        weight = piece.name.replace(".lora.a", ".weight").replace(".lora.b", ".weight")
        if not weight.startswith("decoder."):
            return self._converter.hf_names(replace(piece, name=weight))
        weight, layer = weight.replace("shared_experts.weight", "shared_experts.gate_weight"), weight.split(".")[2]
        if weight.endswith(".router.weight") and layer in self.peft.routers:
            return [self.peft.routers[layer]]
        if piece.expert is None:
            return self._converter.hf_names(replace(piece, name=weight))
        return [expert_target(layer, "gate_up_proj" if "linear_fc1" in weight else "down_proj")]

    def targets(self, piece: Piece) -> list[Target | None]:
        return [self.peft.targets.get(name) for name in self.target_names(piece)]

    def start(self, weight: Piece, saved: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return this rank's parts of A and B, for a piece of a weight."""
        factors = {target: self.peft.start(target, weight.expert, saved) for target in self.targets(weight) if target}
        a = torch.cat([a for a, _ in factors.values()])
        if not weight.name.startswith("decoder."):
            [(_, b)] = factors.values()
            return a, cut(weight, [F.pad(b, (0, 0, 0, weight.shape[0] * weight.count - len(b)))], self._family)
        b = self._diagonal(weight, lambda target: factors[target][1])
        return cut(weight, [a], self._family) if weight.dim == 1 else a, b

    def scales(self, weight: Piece) -> Tensor:
        """Return what B is multiplied by: each matrix's scale, and 0 off the diagonal."""
        if not weight.name.startswith("decoder."):  # one number, since B is as long as the vocabulary
            return torch.tensor(self.peft.targets[self.target_names(weight)[0]].scale)
        return self._diagonal(weight, lambda target: torch.full((target.outputs, target.rank), target.scale))

    def _diagonal(self, weight: Piece, block: Callable[[Target], Tensor]) -> Tensor:
        targets = self.targets(weight)
        heights = [shape[0] for shape in whole_shapes(weight, self._family)]
        heights = heights if len(targets) > 1 else [sum(heights)]
        blocks = [block(t).float() if t else torch.zeros(height, 0) for t, height in zip(targets, heights, strict=True)]
        matrices = torch.block_diag(*blocks).split(heights)
        return cut(weight, matrices, self._family) if weight.dim == 0 else matrices[0]

    def unit(self, piece: Piece) -> str:
        return piece.name

    def to_hf(self, parts: Mapping[Piece, Tensor]) -> dict[str, Tensor]:
        """Join all the pieces of some factors into new tensors under peft's names."""
        found: dict[str, list[Tensor]] = defaultdict(list)
        parameters: dict[tuple[str, int | None], list[Piece]] = defaultdict(list)
        for piece in sorted(parts, key=lambda piece: piece.expert or 0):
            parameters[piece.name, piece.expert].append(piece)
        for pieces in parameters.values():
            piece, matrices = pieces[0], join(pieces, [parts[piece] for piece in pieces], self._family)
            targets, start = self.targets(piece), 0
            matrices = matrices if len(targets) > 1 else [torch.cat(matrices)]
            for at, target in enumerate(targets):
                if target:
                    (a, b), ranks = target.shapes(), slice(start, start := start + target.rank)
                    if piece.name.endswith(".a"):
                        key, factor = a, matrices[0][ranks]
                    else:
                        key, factor = b, matrices[at][: target.outputs, ranks]  # without the vocabulary's padding
                    found[key].append(factor.T if target.is_embedding else factor)
        return {
            key: torch.cat(experts) if ".lora_A." in key else torch.stack(experts, 2).flatten(1).contiguous()
            for key, experts in found.items()
        }
