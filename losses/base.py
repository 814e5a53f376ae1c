"""The contract between an objective and the worker: what a loss is, how losses add up, and how one is called.

A loss sees flat tensors that hold the trained tokens of whole sequences, and returns unreduced values. The worker
weights them from counts over the whole step, so the gradient does not depend on how the step was cut.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from megatron_rl.errors import InputError, suggest
from megatron_rl.losses.batch import LossBatch
from megatron_rl.losses.parameters import LossParameter, find_parameters
from megatron_rl.losses.prepare import Change, attributes_of, prepared_changes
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
        parameter_lr: A constant learning rate for the tensors with `requires_grad` that the loss holds. The worker
            trains its own copies of them, which `get_loss_parameters` returns. None is the model's rate.
    """

    reduction: Reduction = "token_mean"
    whole_groups: bool = False
    head: Literal["lm", "value"] = "lm"
    parameter_lr: float | None = None

    @property
    def requires(self) -> tuple[str, ...]:
        """Fields, or keys of `extra`, that every sample must have. A subclass may set a plain tuple.

        The worker supplies "ref_logprobs" and "teacher" where the samples lack them. `prepare` may add the others.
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
        """Raise `InputError` for a batch that this loss cannot use. It sees the whole call, before any rank starts.

        With local inputs it sees one DP rank's share, unless the loss has `prepare`.
        """

    def prepare(self, samples: Sequence[Sample], logprobs: Sequence[Tensor]) -> Sequence[Sample]:
        """Return the step's samples in their order, with whatever `forward` needs to know of the other samples.

        Overriding it costs a scoring pass. It runs once for the whole step, on the CPU of one rank, and may change
        `extra` and the per-token numbers, such as `advantages`. Give it an argument `entropies` to get those too.

        Args:
            samples: With the reference's log-probs if the loss requires them, and without routes or teacher outputs.
            logprobs: What `compute_logps` returns for the samples, or for a critic what `compute_values` does.
        """
        return samples

    def _changes(
        self, samples: Sequence[Sample], logprobs: Sequence[Tensor], entropies: Sequence[Tensor] | None = None
    ) -> list[Change]:
        entropies = entropies if self._prepares_from_entropies else None
        return prepared_changes(self, samples, logprobs, entropies, self._required_outputs)

    @property
    def _prepares(self) -> bool:
        return type(self).prepare is not LossBase.prepare

    @property
    def _prepares_from_entropies(self) -> bool:
        return "entropies" in inspect.signature(self.prepare).parameters

    @property
    def _required_outputs(self) -> tuple[str, ...]:
        """What the samples must have when `prepare` returns them."""
        return self.requires

    @property
    def _required_inputs(self) -> tuple[str, ...]:
        """What can be checked before any rank starts. `prepare` may add fields, so its loss is checked after it."""
        return () if self._prepares else self.requires

    def adds_no_gradient(self, sample: Sample) -> bool:
        """Say that this sample's loss is zero whatever the weights, so that it is counted but not computed.

        A subclass does not inherit this, since it may add a term for which the claim is false.
        """
        return False

    def __add__(self, other: "LossBase") -> "LossBase":
        return WeightedSum(terms=((1.0, self), (1.0, other)))

    def __mul__(self, weight: float) -> "LossBase":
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


class WeightedSum(LossBase):
    """A weighted sum of losses is a loss: `GRPOLoss() + 0.1 * SFTLoss()`.

    Each term keeps its own reduction, and all share one forward pass. Metrics are named `term/metric`. What a term's
    `prepare` changes, only that term sees.

    Attributes:
        has_two_denominators: Whether some terms average over tokens and others over samples. The worker divides a step
            by one count, so such a sum needs the whole step in one `forward_backward` call.
    """

    def __init__(self, *, terms: Sequence[tuple[float, LossBase]]) -> None:
        self.terms: list[tuple[float, LossBase]] = []
        for weight, loss in terms:
            if not isinstance(loss, LossBase) or not isinstance(weight, int | float) or not math.isfinite(weight):
                raise InputError(f"A term of a sum is a finite weight and a loss, not {weight!r} and {loss!r}.")
            inner = loss.terms if isinstance(loss, WeightedSum) else [(1.0, loss)]
            self.terms += [(weight * factor, term) for factor, term in inner]
        losses = [loss for _, loss in self.terms]
        if len({loss.head for loss in losses}) != 1:
            raise InputError("A sum needs at least one term, and all its terms must train the same model.head.")
        for loss in losses:
            check_declarations(loss)
        per_token = {loss.reduction == "token_mean" for loss in losses}
        self.has_two_denominators = len(per_token) == 2
        self.reduction = "token_mean" if per_token == {True} else "sequence_sum"
        self.head = losses[0].head
        self.whole_groups = any(loss.whole_groups for loss in losses)
        names = [type(loss).__name__.removesuffix("Loss").lower() for loss in losses]
        self._names = [name if names.count(name) == 1 else f"{name}{at}" for at, name in enumerate(names)]

    def __repr__(self) -> str:
        return " + ".join(f"{weight} * {loss!r}" for weight, loss in self.terms)

    @property
    def requires(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, loss in self.terms for name in loss.requires))

    @property
    def _required_inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, loss in self.terms for name in loss._required_inputs))

    @property
    def uses_old_logprobs(self) -> bool:
        return any(loss.uses_old_logprobs for _, loss in self.terms)

    def check(self, samples: Sequence[Sample]) -> None:
        for _, loss in self.terms:
            loss.check(samples)

    def prepare(
        self, samples: Sequence[Sample], logprobs: Sequence[Tensor], entropies: Sequence[Tensor] | None = None
    ) -> Sequence[Sample]:
        changes = {
            f"{name}/prepared": loss._changes(samples, logprobs, entropies)
            for name, (_, loss) in zip(self._names, self.terms, strict=True)
            if loss._prepares
        }
        return [
            sample.replace(extra={**sample.extra, **{key: own[index] for key, own in changes.items()}})
            for index, sample in enumerate(samples)
        ]

    @property
    def _prepares(self) -> bool:
        return type(self).prepare is not WeightedSum.prepare or any(loss._prepares for _, loss in self.terms)

    @property
    def _prepares_from_entropies(self) -> bool:
        return any(loss._prepares_from_entropies for _, loss in self.terms)

    @property
    def _required_outputs(self) -> tuple[str, ...]:
        return ()  # each term's are checked after its own `prepare`

    def adds_no_gradient(self, sample: Sample) -> bool:
        return all(loss.adds_no_gradient(sample) for _, loss in self.terms)

    def forward(self, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
        parts, metrics = [], {}
        for name, (weight, loss) in zip(self._names, self.terms, strict=True):
            output = evaluate(loss, policy, batch._changed(f"{name}/prepared") if loss._prepares else batch)
            rescale = self.has_two_denominators and loss.reduction == "token_mean"
            parts.append(output.values * weight * (batch._samples_per_token if rescale else 1))
            metrics.update({f"{name}/{key}": metric for key, metric in output.metrics.items()})
        return LossOutput(torch.stack(parts).sum(0), metrics)


def evaluate(loss: LossBase, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
    """Return one value per token, such that their plain sum over the step's denominator is the loss."""
    output = loss.forward(policy, batch)
    if not isinstance(output, LossOutput) or not isinstance(output.values, Tensor):
        raise InputError(f"It returned {output!r:.60}. Return LossOutput(values), with a tensor of values.")
    values, tokens, sequences = output.values, len(batch.sequence_ids), len(batch.lengths)
    if values.shape == (tokens,):
        shares = values / batch.lengths[batch.sequence_ids] if loss.reduction == "sequence_mean" else values
    elif values.shape == (sequences,) and loss.reduction != "token_mean":
        shares = (values / batch.lengths)[batch.sequence_ids]
    else:
        cause = "" if values.ndim else ", as if it took a mean or a sum over its micro-batch"
        raise InputError(
            f"Its values have shape {list(values.shape)}{cause}. Return them unreduced: one per trained token, "
            f"[{tokens}], or with a sequence reduction one per sequence, [{sequences}]."
        )
    if not values.requires_grad:
        raise InputError("Its values do not depend on the policy, so nothing would be learned. Is one detached?")
    return LossOutput(shares, output.metrics)


def check_declarations(loss: LossBase) -> None:
    name = type(loss).__name__
    check_choice(f"{name}.reduction", loss.reduction, Reduction)
    for cls in type(loss).__mro__:
        fields = () if "__dataclass_fields__" in vars(cls) else getattr(cls, "__dataclass_fields__", ())
        if ignored := [field for field in fields if field in vars(cls)]:
            raise InputError(f"{cls.__name__} sets {ignored}, which would be ignored. Decorate it with @dataclass.")
    if isinstance(loss.requires, str):
        raise InputError(f"{name}.requires must be a tuple. Write ({loss.requires!r},) with the comma.")
    if loss.head == "value" and loss._prepares_from_entropies:
        raise InputError(f"{name}.prepare takes entropies, which a critic does not have. Remove that argument.")
    if loss.parameter_lr is not None and not 0 <= loss.parameter_lr < math.inf:
        raise InputError(f"{name}.parameter_lr={loss.parameter_lr} must be finite and not negative.")
    _check_held_losses(loss)
    parameters_of(loss)


def _check_held_losses(loss: LossBase) -> None:
    """The worker looks into a sum's terms, but not into a loss whose `forward` another one calls."""
    name = type(loss).__name__
    for path, held in attributes_of(loss).items():
        if not isinstance(held, LossBase):
            continue
        where = f"{name}.{path} is a {type(held).__name__}"
        if held._prepares and not loss._prepares:
            raise InputError(f"{where}, whose prepare would never run. Call it from {name}.prepare, or use a sum.")
        if loss.parameter_lr is None and any(one.lr is not None for one in parameters_of(held).values()):
            raise InputError(f"{where}, whose parameter_lr would be ignored. Set {name}.parameter_lr, or use a sum.")


def parameters_of(loss: LossBase) -> dict[str, LossParameter]:
    """A term's parameters have the same names in a sum as outside it."""
    return find_parameters([*(term for _, term in loss.terms), loss] if isinstance(loss, WeightedSum) else [loss])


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
