"""What a LoRA adapter is on every backend: pairs of factors, which can be copied, swapped for a copy or turned off."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from megatron_rl.bridges.peft_format import FactorFormat
from megatron_rl.bridges.pieces import Piece, Slots

Factors = tuple[Tensor, Tensor]


class Lora(nn.Module):
    """Attributes:
    stand_in: Factors to use in place of its own. An empty tuple turns it off.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.a, self.b = nn.Parameter(a), nn.Parameter(b)
        self.stand_in: tuple[Tensor, ...] | None = None

    def factors(self) -> tuple[Tensor, ...]:
        return (self.a, self.b) if self.stand_in is None else self.stand_in


class Adapter(ABC):
    """A model's LoRA factors.

    Attributes:
        slots: The factors that this rank holds. Each is the `owner` of its slots.
        is_loaded: Whether it started from something other than a zero change to the base.
        rounded_base: On rank 0, the tensors that the saved adapter laid over the base, if they changed it.
    """

    slots: Mapping[Piece, Sequence[Any]]
    format: FactorFormat
    is_loaded: bool
    rounded_base: dict[str, Tensor]
    _loras: Sequence[Lora]

    @abstractmethod
    def merged(self, piece: Piece) -> Tensor:
        """Return a piece of the base with the adapter's change, rounded once."""

    def snapshot(self) -> dict[Lora, Factors]:
        return {lora: (lora.a.detach().clone(), lora.b.detach().clone()) for lora in self._loras}

    def slots_in(self, snapshot: Mapping[Lora, Factors]) -> Slots:
        """Return `slots`, with a snapshot's factors in place of the adapter's own."""
        copies: dict[Tensor, Tensor] = {}
        for lora, (a, b) in snapshot.items():
            copies |= {lora.a: a, lora.b: b}
        return {piece: [s._replace(owner=copies[s.owner]) for s in places] for piece, places in self.slots.items()}

    @contextmanager
    def replaced(self, snapshot: Mapping[Lora, Factors] | None) -> Iterator[None]:
        """Run the model with a snapshot's factors, or with none."""
        for lora in self._loras:
            lora.stand_in = () if snapshot is None else snapshot[lora]
        try:
            yield
        finally:
            for lora in self._loras:
                lora.stand_in = None
