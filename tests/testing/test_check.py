import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from megatron_rl import InputError, Sample
from megatron_rl.cli import app
from megatron_rl.losses import OPSM, DPOLoss, GKDLoss, ImportanceSampling, LossOutput, SFTLoss
from megatron_rl.testing import check_loss, ranks
from megatron_rl.trainer.plugins import LOSSES
from tests.support.ambient import callers_settings
from tests.support.documented import documented
from tests.support.losses import loss_from
from tests.support.ranks import on_ranks

SHIPPED = {name: cls() for name, cls in LOSSES.items() if name != "sum"} | {
    "sum": DPOLoss() + 0.1 * SFTLoss() + GKDLoss(top_k=4),
    "grpo": LOSSES["grpo"](kl_coef=0.1, entropy_coef=0.1, corrections=(OPSM(delta=0.05), ImportanceSampling())),
}


@pytest.fixture(autouse=True)
def _forked_ranks(request, monkeypatch):
    """A new process takes seconds to import Megatron, so only the command's tests start those."""

    def run_two(folder):
        on_ranks(2, lambda rank: ranks._run_rank(folder, rank), join=lambda rank, **_: [rank])
        return False

    if "the_command" not in request.node.name:
        monkeypatch.setattr(ranks, "_run_two", run_two)


def test_a_callers_torch_settings_do_not_fail_a_loss():
    with callers_settings("training"), callers_settings("inference"):
        report = check_loss(SFTLoss())
    assert report, report.cause


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_loss_passes(name):
    report = check_loss(SHIPPED[name])
    assert report, report.cause
    assert {"small micro-batches", "tp=2", "pp=2", "cp=2", "dp=2"} <= set(report.errors)


def test_the_manuals_losses_with_prepare_and_a_parameter_pass():
    report = check_loss(
        documented("ListwiseLoss")() + documented("ForkingTokensLoss")() + documented("FlowLoss")(beta=1)
    )
    assert report, report.cause


def test_the_command_passes_the_example_and_prints_a_table(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    result = CliRunner().invoke(app, ["check-loss", "examples.custom_loss:SoftGateLoss", "tau=0.5"])
    assert (result.exit_code, result.output.count(" ok\n")) == (0, 9)
    assert len(Path("examples/custom_loss.py").read_text().splitlines()) <= 20


def test_the_command_fails_a_loss_that_returns_its_own_mean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (
        "from tests.support.losses import loss_from\nmean = loss_from(lambda policy, batch: policy.logprobs.mean())"
    )
    (tmp_path / "faulty_losses.py").write_text(source)
    result = CliRunner().invoke(app, ["check-loss", "faulty_losses:mean"])
    assert result.exit_code == 1
    assert "took a mean or a sum over its micro-batch" in result.output


def centred(policy, batch):
    return -policy.logprobs * (batch["advantages"] - batch["advantages"].mean())


def by_rank(policy, batch):
    return policy.logprobs * (1 + (dist.get_rank() if dist.is_initialized() else 0))


def paired(policy, batch):
    chosen, rejected = batch.per_sequence(batch.sequence_sum(policy.logprobs)).view(-1, 2).T
    return (rejected - chosen).sigmoid().repeat_interleave(2)


def test_only_the_gradient_of_a_parameter_can_fail_a_loss():
    def forward(self, policy, batch):
        return LossOutput(policy.logprobs + self.shift * len(batch.lengths))

    report = check_loss(loss_from(None, forward=forward, shift=torch.zeros((), requires_grad=True)))
    assert "which other samples are in its micro-batch" in report.cause


@pytest.mark.parametrize(
    ("loss", "cause", "passing"),
    [
        (loss_from(centred), "which other samples are in its micro-batch", ["one micro-batch", "tp=2", "cp=2"]),
        (
            loss_from(by_rank),
            "depends on the rank",
            ["one micro-batch", "small micro-batches", "no prefix sharing", "empty masks"],
        ),
        (loss_from(lambda p, b: p.logprobs, adds_no_gradient=lambda _, s: s.group == 1), "adds_no_gradient", []),
        (loss_from(lambda p, b: p.logprobs * torch.rand_like(p.logprobs)), "random numbers", []),
        (loss_from(lambda p, b: p.logprobs * math.inf), "not finite", []),
        (loss_from(lambda p, b: p.logprobs * 0), "gradient is zero", []),
        (loss_from(lambda p, b: p.logprob), "AttributeError", []),
        (loss_from(paired, whole_groups=True, reduction="sequence_sum"), "works only on pairs", []),
        (loss_from(lambda p, b: p.logprobs, idle=torch.ones(1, requires_grad=True)), "would never change", []),
        (loss_from(None, prepare=lambda _, samples, logprobs: samples[::-1]), "Keep the samples' order", []),
    ],
    ids=["mean", "rank", "skip", "random", "overflow", "zero", "raises", "pairs", "idle", "prepare"],
)
def test_a_wrong_loss_fails_with_its_likely_cause(loss, cause, passing):
    report = check_loss(loss)
    assert not report
    assert cause in report.cause
    assert [case for case, error in report.errors.items() if error < 1e-4] == passing


def test_a_user_can_bring_samples_with_their_own_fields():
    loss = loss_from(lambda policy, batch: -policy.logprobs_at(batch.extra["ids"]).mean(1), requires=("ids",))
    samples = [Sample(prompt=[n], response=[70] * n, extra={"ids": [[n, 5]] * n}) for n in (1, 2, 4)]
    assert check_loss(loss, samples=samples)
    with pytest.raises(InputError, match=r"samples\[0\].extra\['ids'\] is missing"):
        check_loss(loss, samples=[samples[0].replace(extra={})])
