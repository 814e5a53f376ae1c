"""The correction that a run with `max_staleness` chooses counts the gap to the sampler exactly once."""

from dataclasses import dataclass

import pytest
import torch

from megatron_rl import InputError, Sample
from megatron_rl.losses import (
    OPSM,
    CISPOLoss,
    Correction,
    GRPOLoss,
    GSPOLoss,
    ImportanceSampling,
    LossBase,
    LossBatch,
    LossOutput,
    OPMDLoss,
    SAPOLoss,
    SFTLoss,
)
from megatron_rl.trainer.off_policy import corrects_by_ratio, terms_of, with_correction, with_old_logprobs

RATIOS = torch.tensor([0.5, 1.1, 1.5, 3.0])  # of the current policy to the sampler's
STALE = Sample(prompt=[1], response=[2] * 4, advantages=1.0, rollout_logprobs=-2 - RATIOS.log(), weight_version=0)
TRUNCATED, CLIPPED = RATIOS.clamp(max=2), RATIOS * (RATIOS < 1.2)


class OwnRatio(LossBase):
    def forward(self, policy, batch):
        return LossOutput(-(policy.logprobs - batch["old_logprobs"]).exp())


class OwnWeight(Correction):
    requires = ("old_logprobs", "rollout_logprobs")

    def forward(self, policy, batch):
        return LossOutput((batch["old_logprobs"] - batch["rollout_logprobs"]).exp())


class UndeclaredWeight(OwnWeight):
    requires = ()


class UnclearWeight(OwnWeight):
    requires = ("rollout_logprobs",)


@dataclass(frozen=True, kw_only=True)
class IgnoresCorrections(GRPOLoss):
    def forward(self, policy, batch):
        return self.surrogate(policy, batch)


def token_weights(loss):
    """Each term's factor on the gradient of each token's log-prob."""
    logprobs = torch.full((4,), -2.0, requires_grad=True)
    policy = type("Policy", (), {"logprobs": logprobs, "entropy": lambda self: logprobs})()
    samples = with_old_logprobs(loss, [STALE], [STALE]) if loss.uses_old_logprobs else [STALE]
    options = {"indices": [0], "device": torch.device("cpu"), "whole_groups": False, "samples_per_token": 1}
    batch = LossBatch(samples, logprobs=lambda: logprobs, **options)
    return [-torch.autograd.grad(term.forward(policy, batch).values.sum(), logprobs)[0] for term in terms_of(loss)]


CASES = {
    "grpo": (GRPOLoss(), [TRUNCATED]),
    "sapo": (SAPOLoss(), [TRUNCATED]),
    "gspo": (GSPOLoss(), [RATIOS.prod().pow(1 / 4).expand(4)]),
    "cispo": (CISPOLoss(), [RATIOS]),
    "opmd": (OPMDLoss(), [torch.full((4,), 0.5)]),
    "opsm": (GRPOLoss(corrections=(OPSM(delta=9),)), [CLIPPED]),
    "a given weight": (GRPOLoss(corrections=(ImportanceSampling(high=1.2), OPSM(delta=9))), [RATIOS.clamp(max=1.2)]),
    "own loss": (OwnRatio(), [RATIOS]),
    "own forward": (IgnoresCorrections(), [CLIPPED]),
    "own weight": (GRPOLoss(corrections=(OwnWeight(),)), [RATIOS]),
    "undeclared weight": (GRPOLoss(corrections=(UndeclaredWeight(),)), [CLIPPED]),
    "sum": (GRPOLoss() + CISPOLoss() + SFTLoss(), [TRUNCATED, TRUNCATED, torch.ones(4)]),
    "sum with one weight": (GRPOLoss(corrections=(ImportanceSampling(),)) + SAPOLoss(), [TRUNCATED, TRUNCATED]),
    "sum with an own loss": (GRPOLoss() + OwnRatio(), [CLIPPED, RATIOS]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_gap_counts_once(name):
    loss, wanted = CASES[name]
    before = repr(loss)
    torch.testing.assert_close(token_weights(with_correction(loss)[0]), wanted)
    assert repr(loss) == before


def test_what_could_count_the_gap_twice_or_not_at_all_is_refused():
    with pytest.raises(InputError, match="they share old_logprobs"):
        corrects_by_ratio(GRPOLoss(corrections=(ImportanceSampling(),)) + OwnRatio())
    with pytest.raises(InputError, match="UnclearWeight may or may not be an importance weight"):
        corrects_by_ratio(GRPOLoss(corrections=(UnclearWeight(),)))
    bare = [STALE.replace(rollout_logprobs=None)]
    with pytest.raises(InputError, match="a sample with no rollout_logprobs"):
        with_old_logprobs(OwnRatio(), bare, bare)
