"""Supervised fine-tuning."""

from dataclasses import dataclass

from megatron_rl.losses.base import LossBase, LossOutput, PolicyOutput, Reduction
from megatron_rl.losses.batch import LossBatch


@dataclass(frozen=True, kw_only=True)
class SFTLoss(LossBase):
    """`-logprob`, at the worker's temperature like every log-prob.

    Attributes:
        chosen_only: Whether a pair's rejected sample adds 0.
    """

    reduction: Reduction = "token_mean"
    chosen_only: bool = False
    uses_old_logprobs = False

    def forward(self, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
        return LossOutput(-policy.logprobs * batch.extra["chosen"] if self.chosen_only else -policy.logprobs)
