"""What a weight sender reads: the shapes, buckets and log-probs of the model in training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.weights.bucket import Bucket

if TYPE_CHECKING:
    from megatron_rl.bridges.peft_targets import PeftTargets

T = TypeVar("T")
Shapes = Mapping[str, tuple[int, ...]]


class Delivery(NamedTuple):
    """Attributes:
    lane: The ranks that work together. They bring the units whose first holder is among them.
    receivers: Those of them that get every bucket.
    """

    lane: tuple[int, ...]
    receivers: tuple[int, ...]
    bucket_bytes: int


class Lora(NamedTuple):
    """A LoRA adapter. `factors` is a collective, and gives rank 0 the tensors under peft's names."""

    peft: "PeftTargets"
    factors: Callable[[], dict[str, Tensor]]


class Scorer(NamedTuple):
    """`logprobs` is a collective, from token ids to the log-probs of all but the first, at temperature 1."""

    logprobs: Callable[[list[int]], Tensor]
    max_tokens: int
    dtype: str


class WeightSource(ABC):
    """The defaults are those of one process that holds no model.

    Attributes:
        shapes: Of the tensors in the buckets, by their Hugging Face names.
        nbytes: Of all the weights, once their buckets have been read.
        lora: The adapter, which the buckets have merged in.
    """

    shapes: Shapes
    nbytes: int
    rank = 0
    lora: Lora | None = None
    scorer: Scorer | None = None

    @abstractmethod
    def buckets(self, delivery: Delivery, allocate: Callable[[int], Tensor], *, again: bool) -> Iterator[Bucket]:
        """Every rank of the lane must run it to its end. One that is no receiver is given empty buckets.

        A bucket stays intact while the next one is made. With `again`, the buckets may be asked for a second time.
        """

    def lane(self, *, by_stage: bool) -> tuple[int, ...]:
        """Return the ranks of this one's pipeline stage, or else all."""
        return (0,)

    def together(self) -> AbstractContextManager[None]:
        """If the block raises on any of the source's ranks, raise on all."""
        return nullcontext()

    def on_first_rank(self, function: Callable[[], T]) -> T:
        """Call it on the source's first rank alone, and give every rank its result or its error."""
        return function()


def check_shapes(ours: Mapping[str, Sequence[int]], theirs: Mapping[str, Sequence[int]], *, whole: bool) -> None:
    if ours == theirs:  # far quicker, for a MoE's thousands of tensors
        return
    for name in [*ours, *theirs] if whole else ours:
        sent, taken = (list(side[name]) if name in side else "no such tensor" for side in (ours, theirs))
        if sent != taken:
            raise InputError(f"The server runs another model. For {name} it has {taken}, and the update has {sent}.")
