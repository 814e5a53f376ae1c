"""A colocated run counts its servers' responses, and accounts for its turns on the devices."""

from pathlib import Path

import pytest

from megatron_rl.report.phases import phase_seconds
from megatron_rl.report.run import read_run
from tests.support.progress import last_lines
from tests.support.runs import make_run_folder, train_here
from tests.support.servers import sglang_python

pytestmark = [pytest.mark.sglang, pytest.mark.large]


def test_a_colocated_runs_phases_add_up_and_its_ranks_are_profiled(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    servers = f"rollout.sglang={{colocate: true, python: {sglang_python()}, flags: {{skip-tokenizer-init: true}}}}"
    with last_lines() as shown:
        lines = train_here(servers, "reward.name=tests.support.rewards:small_numbers", "log.profile_step=2")
    assert f"Generating | 16 of 16 responses | {lines[-1]['tokens/generated']} tokens" in shown
    assert Path("out/profile/step-000002/rank-0.json.gz").exists()
    for step in read_run(Path("out")).steps:
        phases = phase_seconds(step)
        assert sum(phases.values()) == pytest.approx(step.metrics["time/step"])
        assert all(phases[name] > 0 for name in ("Offloading", "Weight update", "Generation", "Other"))
