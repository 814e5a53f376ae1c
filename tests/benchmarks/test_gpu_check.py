import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.gpu_check import runner as runner_module
from benchmarks.gpu_check.__main__ import CHECKS, SYSTEMS
from benchmarks.gpu_check.families import main_cases
from benchmarks.gpu_check.runner import Runner, StepFailed
from benchmarks.gpu_check.speed import MODELS, WORKLOADS
from megatron_rl.kernels.layer_passes import LayerPasses


def gpu_check(table, *variables):
    options = f"PYTHON={sys.executable}", f"TABLE={table}", "ARGS=--device cpu --tiny --repeats 1 --seconds 540"
    command = ["make", "--silent", "--no-print-directory", "gpu-check", *options, *variables]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


@pytest.mark.large  # CI rehearses each check, and runs a list of them here
def test_the_whole_check_passes_on_a_cpu_at_a_tiny_size(tmp_path):
    with gpu_check(table := tmp_path / "table.txt") as run:
        first = run.stdout.readline()
        assert run.poll() is None
        assert table.read_text().splitlines()[0] in first  # a visit that is cut short keeps its rows
        printed = first + run.stdout.read()
    assert run.returncode == 0, printed
    rows = table.read_text().splitlines()
    assert all(row in printed for row in rows)
    assert [row.split()[0] for row in rows if " skipped " in row] == ["transformer_engine"]
    assert sum(" ok " in row and "error" in row for row in rows) == sum(map(len, CHECKS.values())) - 1
    assert sum(" ok " in row and row.startswith("family ") for row in rows) == len(main_cases())
    assert sum(" ok " in row and row.startswith("sparse_attention") for row in rows) == 2
    assert sum(" ok " in row and "its twin" in row for row in rows) == len(LayerPasses._fields)
    assert sum(" ok " in row and "change with the call" in row for row in rows) == 2 * 10  # in each dtype
    assert sum(" ok " in row and "0 of 8 log-probs differ" in row for row in rows) == len(MODELS)
    assert sum(" ok " in row and "tokens/s" in row for row in rows) == len(MODELS) * len(WORKLOADS) * len(SYSTEMS)


def test_a_list_of_checks_runs_only_those(tmp_path):
    with gpu_check(table := tmp_path / "table.txt", "CHECKS=experts transformer_engine") as run:
        run.communicate(timeout=200)
    assert run.returncode == 0
    assert [row.split()[0] for row in table.read_text().splitlines()] == ["experts", "experts", "transformer_engine"]


def test_a_step_that_raises_dies_or_hangs_does_not_stop_the_next(monkeypatch):
    monkeypatch.setattr(runner_module, "_start", os.getpid)
    with closing(Runner(total_seconds=200, step_seconds=2)) as runner:
        for step, argument, message in ((int, "x", "ValueError"), (os._exit, 1, "Broken"), (time.sleep, 99, "after 2")):
            with pytest.raises(StepFailed, match=message):
                runner.run(step, argument)
        assert runner.run(abs, -1) == 1
    with pytest.raises(StepFailed, match="no time was left"):
        Runner(total_seconds=0, step_seconds=2).run(abs, -1)
