"""What every kind of attention says of itself. A recurrent layer counts as a kind of attention."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from megatron_rl.bridges.rules import WeightRule


class AttentionCosts(NamedTuple):
    """Of one layer, with all its heads. Memory is counted in entries of the model's dtype.

    Attributes:
        token: The multiplications for each token that do not grow with its sequence: the weights, and any recurrence.
        pair: The multiplications for one query and one key that it attends to.
        most_keys: How many keys a query attends to at most, or None for all that come before it.
        scan: The multiplications, in the forward pass alone, for one query and every earlier key, to choose the keys.
        saved: What a token leaves for the backward pass on one TP rank.
        gathered: What one TP rank keeps besides for each token of every CP rank, its own included.
        cached: What a token takes in a rollout engine's cache.
        state: What a sequence takes there besides, whatever its length.
    """

    token: int = 0
    pair: int = 0
    most_keys: int | None = None
    scan: int = 0
    saved: int = 0
    gathered: int = 0
    cached: int = 0
    state: int = 0


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(ABC):
    """Attributes:
    shares_prefixes: Whether it can compute a prefix once for all the samples that have it.
    cp_cut: Where CP may cut a sample: between any two tokens, or nowhere.
    """

    shares_prefixes: bool = True
    cp_cut: Literal["anywhere", "nowhere"] = "anywhere"

    @abstractmethod
    def weight_rules(self, hf: Any) -> list[WeightRule]: ...

    @abstractmethod
    def costs(self, hf: Any, tp: int = 1) -> AttentionCosts: ...

    @abstractmethod
    def divided_by_tp(self, hf: Any, tp: int) -> dict[str, int]:
        """The counts that `tp` must divide, by what an error calls them."""

    @property
    def fits_transformer_engine(self) -> bool:
        """Whether it can be built from Transformer Engine's layers."""
        return False


class NoAttention(AttentionSpec):
    """Of a layer that is only an MLP."""

    def weight_rules(self, hf: Any) -> list[WeightRule]:
        return []

    def costs(self, hf: Any, tp: int = 1) -> AttentionCosts:
        return AttentionCosts()

    def divided_by_tp(self, hf: Any, tp: int) -> dict[str, int]:
        return {}


def linear_rule(module: str, dim: int | None, *hf_modules: str, **options: Any) -> WeightRule:
    return WeightRule(f"{module}.weight", [f"{one}.weight" for one in hf_modules], dim, lora="linear", **options)
