"""The reference trainer runs a user's loss that prepares its steps and has a parameter of its own."""

from contextlib import nullcontext
from pathlib import Path

import pytest

from megatron_rl.compat.ray import loopback_ray
from tests.support.runs import in_this_process, make_run_folder, train_here, untimed

SOURCE = """\
import torch
from megatron_rl.losses import LossBase, LossOutput


class Balanced(LossBase):
    requires = ("reward", "centred")
    reduction, uses_old_logprobs, parameter_lr = "sequence_mean", False, 0.5
    log_z = torch.zeros((), requires_grad=True)

    def prepare(self, samples, logprobs):
        mean = sum(sample.extra["reward"] for sample in samples) / len(samples)
        return [sample.replace(extra={"centred": sample.extra["reward"] - mean}) for sample in samples]

    def forward(self, policy, batch):
        gap = self.log_z + batch.sequence_mean(policy.logprobs) - batch.extra["centred"]
        return LossOutput(gap.square(), {"log_z": self.log_z})
"""


@pytest.mark.parametrize("dp", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.large])])
def test_a_resumed_run_goes_on_with_the_parameter(tmp_path, monkeypatch, dp):
    monkeypatch.chdir(make_run_folder(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    Path("balanced_loss.py").write_text(SOURCE)
    options = ["loss.name=balanced_loss:Balanced", "checkpoint={}", f"parallel.dp={dp}"]
    with in_this_process(), loopback_ray() if dp > 1 else nullcontext():
        whole = train_here(*options, "steps=3", into="whole")
        train_here(*options, "steps=1")
        assert untimed(train_here(*options, "steps=3")) == untimed(whole)
    assert [line["log_z"] for line in whole] == pytest.approx([0, 0.5, 1], abs=0.05)
