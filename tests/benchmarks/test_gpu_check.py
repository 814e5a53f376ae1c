import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.gpu_check import runner as runner_module
from benchmarks.gpu_check.__main__ import CHECKS, SYSTEMS
from benchmarks.gpu_check.runner import Runner, StepFailed
from benchmarks.gpu_check.speed import MODELS, WORKLOADS


def test_the_whole_check_passes_on_a_cpu_at_a_tiny_size():
    options = f"PYTHON={sys.executable}", "ARGS=--device cpu --tiny --repeats 1 --seconds 540"
    command = ["make", "--silent", "--no-print-directory", "gpu-check", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=590)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = done.stdout.splitlines()
    assert sum(" ok " in row and "error" in row for row in rows) == sum(map(len, CHECKS.values()))
    assert sum(" ok " in row and "tokens/s" in row for row in rows) == len(MODELS) * len(WORKLOADS) * len(SYSTEMS)


def test_a_step_that_raises_dies_or_hangs_does_not_stop_the_next(monkeypatch):
    monkeypatch.setattr(runner_module, "_start", os.getpid)
    with closing(Runner(total_seconds=200, step_seconds=2)) as runner:
        for step, argument, message in ((int, "x", "ValueError"), (os._exit, 1, "Broken"), (time.sleep, 99, "after 2")):
            with pytest.raises(StepFailed, match=message):
                runner.run(step, argument)
        assert runner.run(abs, -1) == 1
    with pytest.raises(StepFailed, match="no time was left"):
        Runner(total_seconds=0, step_seconds=2).run(abs, -1)
