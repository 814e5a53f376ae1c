"""A whole objective. Check it with: megatron-rl check-loss examples.custom_loss:SoftGateLoss"""

from dataclasses import dataclass

import torch

from megatron_rl.losses import LossBase, LossBatch, LossOutput, PolicyOutput


@dataclass(frozen=True, kw_only=True)
class SoftGateLoss(LossBase):
    tau: float = 1.0
    requires = ("advantages",)
    reduction = "sequence_mean"

    def forward(self, policy: PolicyOutput, batch: LossBatch) -> LossOutput:
        ratio = (policy.logprobs - batch["old_logprobs"]).exp()
        gate = 4 / self.tau * torch.sigmoid(self.tau * (ratio - 1))
        return LossOutput(-gate * batch["advantages"], metrics={"ratio": ratio})
