"""What must be the same in the worker that saves a checkpoint and in one that loads it. No layout changes any of it."""

import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backend.megatron.optimizer import moment_names
from megatron_rl.checkpoint.boxes import tensor_name
from megatron_rl.errors import InputError
from megatron_rl.model.lora import LoraAdapter
from megatron_rl.model.model import Model
from megatron_rl.ranks import gather

_REMEDIES = {
    "starting_weights": "model.path must hold the weights that the run started from: they are its reference and base.",
    "optimizer.moments": "optimizer.momentum must be 0 in both, or in neither.",
}


class Identity:
    """Build it while the model still has its starting weights."""

    def __init__(self, model: Model, adapter: LoraAdapter | None) -> None:
        self._model, self._adapter = model, adapter
        self._sums = torch.stack([_sum_of_bits(places[0].data) for places in model.slots.values()]).tolist()

    def describe(self) -> dict[str, Any]:
        """A collective."""
        config, adapter = self._model.config, self._adapter
        described = {
            "model_type": self._model.family.hf.model_type,
            "model.head": config.model.head,
            "model.dtype": config.model.dtype,
            "starting_weights": self._fingerprint(),
            "optimizer.name": config.optimizer.name,
            "optimizer.moments": moment_names(config.optimizer),
            "lora": adapter is not None,
        }
        if adapter is not None:
            described |= {f"lora.{name}": getattr(adapter.format.peft.config, name) for name in ("r", "lora_alpha")}
            layers = {  # the patterns and rsLoRA show only in each matrix's rank and scale
                f"lora.{piece.name.removesuffix('.lora.a')}": [
                    target and {"r": target.rank, "scale": target.scale} for target in adapter.format.targets(piece)
                ]
                for piece in adapter.slots
                if piece.name.endswith(".lora.a")
            }
            for theirs in gather(layers):
                described |= theirs
        return described

    def check(self, saved: dict[str, Any], path: Path) -> None:
        """A collective."""
        ours = self.describe()
        # A key that a later release adds must not refuse this release's checkpoints.
        for key in [*saved, *(key for key in ours if key.startswith("lora."))]:
            if ours.get(key) != saved.get(key):
                remedy = _REMEDIES.get(key, "Configure the worker as the one that saved it.")
                raise InputError(
                    f"{path} has {key}={saved.get(key)!r}, but this worker has {ours.get(key)!r}. {remedy}"
                )

    def _fingerprint(self) -> str:
        mine = {(tensor_name(p), p.index): total for p, total in zip(self._model.slots, self._sums, strict=True)}
        totals: Counter[str] = Counter()
        for (name, _), total in {part: total for theirs in gather(mine) for part, total in theirs.items()}.items():
            totals[name] += total
        lines = "".join(f"{name} {total}\n" for name, total in sorted(totals.items()))
        return f"{zlib.crc32(lines.encode()):08x}"


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Integers add up exactly, in any order, and padding adds nothing. The blocks bound the memory of the cast."""
    bits = tensor.view(-1).view(torch.int16)
    return torch.stack([block.sum() for block in bits.split(1 << 24)]).sum()
