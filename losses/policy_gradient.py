"""What the policy-gradient objectives share: off-policy corrections, a KL penalty and an entropy bonus."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.losses.base import LossBase, LossOutput, PolicyOutput, Reduction, check_choice, check_range
from megatron_rl.losses.batch import LossBatch
from megatron_rl.sample import Sample

KLEstimator = Literal["k1", "k2", "k3", "k3_ratio"]


class Correction(ABC):
    """A per-token factor on the policy term. It carries no gradient and leaves the denominator as it is."""

    requires: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def forward(self, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
        """Return the factor of each token, and any metrics."""


@dataclass(frozen=True, kw_only=True)
class PolicyGradientLoss(LossBase):
    """`corrections * surrogate + kl_coef * KL - entropy_coef * entropy`. A subclass writes `surrogate`.

    Attributes:
        kl_estimator: With `d = ref - logprob`: `k1` is `-d`, `k2` is `d^2 / 2`, and `k3` is `exp(d) - 1 - d`, whose
            gradient is that of KL(ref || policy). `k3_ratio` multiplies k3 by the policy ratio, as DeepSeek-V3.2
            does, which gives the gradient of KL(policy || ref).
    """

    kl_coef: float = 0.0
    kl_estimator: KLEstimator = "k3"
    entropy_coef: float = 0.0
    reduction: Reduction = "token_mean"
    corrections: tuple[Correction, ...] = ()

    def __post_init__(self) -> None:
        name = type(self).__name__
        check_range(self, "kl_coef", 0)
        check_choice(f"{name}.kl_estimator", self.kl_estimator, KLEstimator)
        check_choice(f"{name}.reduction", self.reduction, Reduction)
        if not isinstance(self.corrections, tuple | list) or not all(
            isinstance(correction, Correction) for correction in self.corrections
        ):
            raise InputError(f"{name}.corrections must be a tuple such as (OPSM(delta=0.1),), not {self.corrections}.")

    @property
    def requires(self) -> tuple[str, ...]:
        reference = ("ref_logprobs",) if self.kl_coef else ()
        return ("advantages", *reference, *(name for correction in self.corrections for name in correction.requires))

    @abstractmethod
    def surrogate(self, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
        """Return the policy term of each token."""

    def forward(self, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
        surrogate = self.surrogate(policy, batch)
        values, metrics = surrogate.values, {"entropy": policy.entropy(), **surrogate.metrics}
        for correction in self.corrections:
            factor = correction.forward(policy, batch)
            values = values * factor.values.detach()
            metrics.update(factor.metrics)
        if self.kl_coef:
            metrics["kl"] = kl = self._kl(policy, batch)
            values = values + self.kl_coef * kl
        if self.entropy_coef:
            values = values - self.entropy_coef * policy.entropy()
        return LossOutput(values, metrics)

    def _kl(self, policy: PolicyOutput, batch: LossBatch) -> Tensor:
        gap = batch["ref_logprobs"] - policy.logprobs
        if self.kl_estimator == "k1":
            return -gap
        if self.kl_estimator == "k2":
            return gap.square() / 2
        k3 = gap.expm1() - gap
        return k3 if self.kl_estimator == "k3" else k3 * (policy.logprobs - batch["old_logprobs"]).exp()

    def _only_zero_advantages(self, sample: Sample) -> bool:
        """Whether the loss of this sample is zero, given a surrogate that is proportional to the advantage."""
        if self.kl_coef or self.entropy_coef or sample.advantages is None:
            return False
        if not sample.advantages.ndim and sample.advantages.item():  # the usual case, for thousands of samples a step
            return not sample.response.numel() or (sample.loss_mask is not None and not sample.loss_mask.numpy().any())
        return not (sample.trained.numpy() & (sample.advantages.numpy() != 0)).any()
