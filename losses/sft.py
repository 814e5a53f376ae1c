"""Supervised fine-tuning."""

from dataclasses import dataclass

from megatron_rl.losses.base import LossBase, LossOutput, PolicyOutput, Reduction
from megatron_rl.losses.batch import LossBatch


@dataclass(frozen=True, kw_only=True)
class SFTLoss(LossBase):
    """`-logprob`, at the worker's temperature like every log-prob. The rejected sample of a pair adds 0."""

    reduction: Reduction = "token_mean"
    uses_old_logprobs = False

    def forward(self, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
        return LossOutput(-policy.logprobs * batch.extra.get("chosen", 1.0))
