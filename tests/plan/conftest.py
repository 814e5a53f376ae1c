import shlex

import pytest
from typer.testing import CliRunner

from megatron_rl.cli import app
from tests.support.large_models import save_architectures


@pytest.fixture
def plan(request, tmp_path, monkeypatch):
    """Plan the test module's `RUN`, in a folder that has the large models' config.json, and no weights or data."""
    monkeypatch.chdir(save_architectures(tmp_path))
    (tmp_path / "run.yaml").write_text(request.module.RUN)
    return lambda arguments="": CliRunner().invoke(app, ["plan", "run.yaml", *shlex.split(arguments)])
