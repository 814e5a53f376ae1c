"""The contract between an objective and the engine.

A loss sees flat tensors that hold the trained tokens of whole sequences, and returns unreduced values. The engine
weights them from counts over the whole step, so the gradient does not depend on how the step was cut.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from torch import Tensor

from megatron_rl.errors import InputError, suggest
from megatron_rl.losses.batch import LossBatch
from megatron_rl.losses.parameters import check_holds_no_parameters
from megatron_rl.sample import Sample

Reduction = Literal["token_mean", "sequence_mean", "sequence_sum"]
MetricReduction = Literal["mean", "sequence_mean", "sum", "max", "min"]
_NEEDS_LM = "A critic has no distribution over tokens. Read policy.values."


class PolicyOutput:
    """What the model says at each trained token: fp32, differentiable, and at the worker's temperature.

    A critic has only `values`, and a language model has everything else.
    """

    @property
    def logprobs(self) -> Tensor:
        """The log-prob of each trained token, `[tokens]`."""
        raise InputError(_NEEDS_LM)

    @property
    def values(self) -> Tensor:
        """The critic's value of the state in which each trained token was chosen, `[tokens]`."""
        raise InputError("Only a critic has values. Set head = 'value' on the loss, and model.head='value'.")

    def entropy(self) -> Tensor:
        """Return the entropy over the whole vocabulary, `[tokens]`."""
        raise InputError(_NEEDS_LM)

    def logprobs_at(self, ids: Tensor) -> Tensor:
        """Return the log-probs of other token ids, `[tokens]` or `[tokens, k]` like `ids`."""
        raise InputError(_NEEDS_LM)

    def divergence(self, *, beta: float, temperature: float = 1.0, top_k: int | None = None) -> Tensor:
        """Return the generalized JSD from the teacher, `[tokens]`, as `GKDLoss` defines it.

        The loss must list "teacher" in `requires`. `temperature` replaces the worker's.
        """
        raise InputError(_NEEDS_LM)


@dataclass(frozen=True)
class Metric:
    """Values to log, with how to reduce them over the step. A bare tensor is taken as a `mean` over tokens."""

    values: Tensor
    reduce: MetricReduction = "mean"

    def __post_init__(self) -> None:
        check_choice("Metric.reduce", self.reduce, MetricReduction)


@dataclass(frozen=True)
class LossOutput:
    """What to minimize, one value per token or per sequence, and what to log."""

    values: Tensor
    metrics: Mapping[str, Tensor | Metric] = field(default_factory=dict)


class LossBase(ABC):
    """An objective. Subclass it, usually as a frozen dataclass, and write `forward`.

    Attributes:
        reduction: `token_mean` averages over all trained tokens of the step. `sequence_mean` averages within each
            sample and `sequence_sum` adds within each; both then average over samples.
        whole_groups: Keep the samples of one `group` in one micro-batch, as `batch.group_sum` needs.
        head: The `model.head` that the loss trains.
    """

    reduction: Reduction = "token_mean"
    whole_groups: bool = False
    head: Literal["lm", "value"] = "lm"

    @property
    def requires(self) -> tuple[str, ...]:
        """Fields, or keys of `extra`, that every sample must have. A subclass may set a plain tuple.

        The worker supplies "ref_logprobs" and "teacher" where the samples lack them.
        """
        return ()

    @property
    def uses_old_logprobs(self) -> bool:
        """Whether a stale sample without `old_logprobs` is an error. A loss with no ratio may set it to False."""
        return True

    @abstractmethod
    def forward(self, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
        """Return the unreduced loss of one micro-batch."""

    def check(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Raise `InputError` for a batch that this loss cannot use. It sees the whole call, before any rank starts."""

    def adds_no_gradient(self, sample: Sample) -> bool:
        """Say that this sample's loss is zero whatever the weights, so that it is counted but not computed.

        A subclass does not inherit this, since it may add a term for which the claim is false.
        """
        return False

    def __add__(self, other: "LossBase") -> "LossBase":
        from megatron_rl.losses.weighted_sum import WeightedSum

        return WeightedSum(terms=((1.0, self), (1.0, other)))

    def __mul__(self, weight: float) -> "LossBase":
        from megatron_rl.losses.weighted_sum import WeightedSum

        return WeightedSum(terms=((weight, self),))

    __rmul__ = __mul__

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "adds_no_gradient" not in vars(cls):
            cls.adds_no_gradient = LossBase.adds_no_gradient  # type: ignore[method-assign]
        for name in getattr(cls, "__dataclass_fields__", {}):
            if name in vars(cls) and name not in inspect.get_annotations(cls):
                raise TypeError(
                    f"{cls.__name__}.{name} would be ignored, because a base class has a dataclass field of that name. "
                    f"Make {cls.__name__} a dataclass, and give {name} a type annotation."
                )


def check_declarations(loss: LossBase) -> None:
    name = type(loss).__name__
    check_choice(f"{name}.reduction", loss.reduction, Reduction)
    for cls in type(loss).__mro__:
        fields = () if "__dataclass_fields__" in vars(cls) else getattr(cls, "__dataclass_fields__", ())
        if ignored := [field for field in fields if field in vars(cls)]:
            raise InputError(f"{cls.__name__} sets {ignored}, which would be ignored. Decorate it with @dataclass.")
    if isinstance(loss.requires, str):
        raise InputError(f"{name}.requires must be a tuple. Write ({loss.requires!r},) with the comma.")
    check_holds_no_parameters(loss)


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        raise InputError(f"{name}={value!r} is not known. {suggest(str(value), get_args(choices))}")


def check_range(owner: object, name: str, low: float, high: float = float("inf"), *, open_low: bool = False) -> None:
    """Refuse an option outside its range. None passes; NaN does not."""
    value = getattr(owner, name)
    if value is not None and not ((low < value if open_low else low <= value) and value <= high):
        bounds = f"{'(' if open_low else '['}{low}, {high}]"
        raise InputError(f"{type(owner).__name__}.{name}={value} must lie in {bounds}.")
