"""Only Megatron's known, harmless notices are hidden."""

import logging
import subprocess
import sys
import warnings

import pytest

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support.models import make_samples
from tests.support.workers import config


@pytest.mark.parametrize("name", ["qwen3-tied", "deepseek"])
def test_a_start_shows_only_what_is_not_known(tiny, name, monkeypatch, caplog, capsys):
    from megatron_rl.backend.megatron import optimizer
    from megatron_rl.model import model

    def noisy(build):
        def wrapper(*args, **kwargs):
            warnings.warn("warned", stacklevel=1)
            logging.getLogger("megatron.core.models.gpt.gpt_model").warning("logged")
            print("printed")
            return build(*args, **kwargs)

        return wrapper

    monkeypatch.setattr(model, "Chunk", noisy(model.Chunk))
    monkeypatch.setattr(optimizer, "DistributedDataParallel", noisy(optimizer.DistributedDataParallel))
    options = config(tiny(name))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # as Python does
        with MegatronWorker(options) as worker:
            worker.train_step(make_samples(), GRPOLoss())
    assert [str(warning.message) for warning in shown] == ["warned"] * 2
    assert caplog.messages == ["logged"] * 2
    assert capsys.readouterr().out == "printed\n" * 2


@pytest.mark.slow
def test_importing_megatron_is_quiet():
    command = [sys.executable, "-c", "import megatron_rl.backend.megatron.backend"]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=200) == ""
