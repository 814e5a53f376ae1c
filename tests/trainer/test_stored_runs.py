"""A run folder that an earlier commit wrote goes on as it did there. docs/contributing.md says how it was made."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from megatron_rl.trainer.checkpoints import Checkpoints
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.loop import train
from tests.support import reference
from tests.support.runs import in_this_process, read_metrics

STORED = Path(__file__).parents[1] / "stored" / "54e4c8a"
COMPARED = ("step", "lr", "tokens/trained", "reward/mean", "loss", "kl", "entropy", "grad_norm")


@pytest.mark.parametrize("config", ["config.yaml", "out/run.yaml"])
def test_a_stored_run_resumes_and_takes_the_steps_that_its_own_commit_took(tmp_path, monkeypatch, config):
    monkeypatch.chdir(shutil.copytree(STORED / "run", tmp_path / "run"))
    with in_this_process():
        train(read_config(Path(config), ["steps=4"]))

    lines, wanted = read_metrics(Path("out")), read_metrics(STORED / "went_on")
    assert lines[:3] == read_metrics(STORED / "run" / "out")  # with their timings, so they were not run again
    for ours, theirs in zip(lines[3:], wanted[3:], strict=True):
        assert [ours[name] for name in COMPARED] == pytest.approx([theirs[name] for name in COMPARED], rel=1e-4)
    assert lines[-1]["eval/reward/mean"] == pytest.approx(wanted[-1]["eval/reward/mean"])
    reference.assert_close(load_file("out/model/model.safetensors"), load_file(STORED / "went_on/model.safetensors"))
    assert Checkpoints("out/checkpoints").latest().step == 4
    earlier = (STORED / "run/out/model/model.safetensors").read_bytes()
    assert earlier in [file.read_bytes() for file in Path("out").rglob("model.safetensors")]
