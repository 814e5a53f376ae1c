"""What must be the same in the worker that saves a checkpoint and in one that loads it. No layout changes any of it."""

import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.bridges.auto_family import is_router_bias
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.peft_format import FactorFormat
from megatron_rl.bridges.pieces import Piece, Slots
from megatron_rl.checkpoint.boxes import tensor_name
from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError
from megatron_rl.ranks import gather

_REMEDIES = {
    "starting_weights": "model.path must hold the weights that the run started from: they are its reference and base.",
    "optimizer.moments": "optimizer.momentum must be 0 in both, or in neither.",
}


class Identity:
    """Build it while the model still has its starting weights.

    Args:
        lora: An adapter's format, and this rank's pieces of its factors.
    """

    def __init__(
        self,
        config: WorkerConfig,
        family: Family,
        slots: Slots,
        lora: tuple[FactorFormat, list[Piece]] | None,
    ) -> None:
        self._config, self._family, self._lora = config, family, lora
        weights, dtype = {piece: places[0].data for piece, places in slots.items()}, getattr(torch, config.model.dtype)
        self._sums = _sums(weights)
        # Earlier releases rounded some routers, and under FSDP some routers' biases, that now stay in fp32.
        routers = {
            piece: one.to(dtype)
            for piece, one in weights.items()
            if piece.rule.lora == "router" or is_router_bias(piece.name)
        }
        self._rounded_sums = self._sums | (_sums(routers) if routers else {})

    def describe(self) -> dict[str, Any]:
        """A collective."""
        config = self._config
        described = {
            **({} if config.backend == "megatron" else {"backend": config.backend}),
            "model_type": self._family.hf.model_type,
            "model.head": config.model.head,
            "model.dtype": config.model.dtype,
            "starting_weights": _fingerprint(self._sums),
            "optimizer.name": config.optimizer.name,
            "optimizer.moments": config.optimizer.moments,
            "lora": self._lora is not None,
        }
        if self._lora is not None:
            form, factors = self._lora
            described |= {f"lora.{name}": getattr(form.peft.config, name) for name in ("r", "lora_alpha")}
            layers = {  # the patterns and rsLoRA show only in each matrix's rank and scale
                f"lora.{name}": [target and {"r": target.rank, "scale": target.scale} for target in targets]
                for name, targets in form.by_layer(factors).items()
            }
            for theirs in gather(layers):
                described |= theirs
        return described

    def check(self, saved: dict[str, Any], path: Path) -> None:
        """A collective."""
        ours = self.describe()
        if saved.get("starting_weights") == (rounded := _fingerprint(self._rounded_sums)):
            ours["starting_weights"] = rounded
        if (backend := saved.get("backend", "megatron")) != self._config.backend:
            raise InputError(
                f"{path} was saved with backend={backend!r}, and resumes only there. To change the backend, start a "
                "new run from save_hf's model."
            )
        # A key that a later release adds must not refuse this release's checkpoints.
        for key in [*saved, *(key for key in ours if key.startswith("lora."))]:
            if ours.get(key) != saved.get(key):
                remedy = _REMEDIES.get(key, "Configure the worker as the one that saved it.")
                raise InputError(
                    f"{path} has {key}={saved.get(key)!r}, but this worker has {ours.get(key)!r}. {remedy}"
                )


def _fingerprint(own: dict[tuple[str, int], int]) -> str:
    totals: Counter[str] = Counter()
    sums = {part: total for theirs in gather(own) for part, total in theirs.items()}
    for (name, _), total in sums.items():
        totals[name] += total
    lines = "".join(f"{name} {total}\n" for name, total in sorted(totals.items()))
    return f"{zlib.crc32(lines.encode()):08x}"


def _sums(weights: dict[Piece, Tensor]) -> dict[tuple[str, int], int]:
    sums = torch.stack([_sum_of_bits(weight) for weight in weights.values()]).tolist()
    return {(tensor_name(piece), piece.index): total for piece, total in zip(weights, sums, strict=True)}


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Integers add up exactly, in any order, and padding adds nothing. The blocks bound the memory of the cast."""
    bits = tensor.view(-1).view(torch.int16)
    return torch.stack([block.sum() for block in bits.split(1 << 24)]).sum()
