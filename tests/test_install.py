"""The package as users get it: built, installed elsewhere, and run beside modules of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

from tests.support import reference
from tests.support.runs import make_run_folder, read_metrics

ROOT = Path(__file__).parents[1]
USERS_LOSSES = """\
from dataclasses import dataclass
import megatron_rl.losses as theirs

@dataclass(frozen=True, kw_only=True)
class Reinforce(theirs.LossBase):
    scale: float = 1.0
    requires = ("advantages",)

    def forward(self, policy, batch):
        assert "installed" in theirs.__file__
        return theirs.LossOutput(-policy.logprobs * batch["advantages"], {"scale": batch.lengths * 0 + self.scale})

def small_numbers(attempt):
    return sum(word.isdigit() and int(word) < 10 for word in attempt.text.split()) / 4
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, timeout=240, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains_beside_a_users_losses_module(tmp_path, source):
    checkout, site, work = tmp_path / "checkout", tmp_path / "installed", make_run_folder(tmp_path / "work")
    shutil.copytree(
        ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "outputs", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, checkout)
        [requirement] = tmp_path.glob("*.whl")
    else:
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"megatron_rl", "bin"}
    assert (site / "megatron_rl" / "bridges" / "mbridge_mapping.py").exists()

    (work / "losses.py").write_text(USERS_LOSSES)
    (work / "out").mkdir()
    (work / "out" / "metrics.jsonl").write_text("an earlier run")
    overrides = ["loss.name=losses:Reinforce", "loss.scale=2", "reward.name=losses:small_numbers", "steps=12"]
    run(
        site / "bin" / "megatron-rl",
        "train",
        "run.yaml",
        *overrides,
        cwd=work,
        env={**os.environ, "PYTHONPATH": str(site)},
    )

    lines = read_metrics(work / "out")
    assert [(line["step"], line["data/rows"], line["scale"]) for line in lines] == [(n, 5, 2) for n in range(1, 13)]
    assert max(line["logprob_gap/max"] for line in lines) < 1e-4
    assert fmean(line["reward/mean"] for line in lines[-3:]) > lines[0]["reward/mean"] + 0.3
    assert (work / "out" / "earlier-1" / "metrics.jsonl").read_text() == "an earlier run"
    assert reference.load(work / "out" / "model").config.model_type == "llama"
