"""The built wheel in a new environment that has no Ray, SGLang, Transformer Engine, Apex or GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.support.models import save_model

LEFT_OUT = re.compile(r"(ray|sglang|transformer_engine|apex|deep_ep|megatron_rl)\b|.*\.pth$|__editable__")
SCRIPT = """\
import json, sys
from importlib.util import find_spec

import megatron_rl
from megatron_rl import MegatronWorker, WorkerConfig, WorkerGroup
from megatron_rl.losses import LossBase, LossOutput

found = {"file": megatron_rl.__file__, "loaded": [name for name in sys.modules if name.split(".")[0] == "megatron"]}
found["present"] = [name for name in ("ray", "sglang", "transformer_engine", "apex") if find_spec(name)]

from typer.testing import CliRunner
from megatron_rl.cli import app
from megatron_rl.testing import check_loss

class Reinforce(LossBase):
    requires = ("advantages",)

    def forward(self, policy, batch):
        return LossOutput(-policy.logprobs * batch["advantages"])

def refusal(cls, model={}, **sections):
    try:
        cls(WorkerConfig(model={"path": "model", **model}, **sections))
    except Exception as error:
        return str(error)

found["errors"] = check_loss(Reinforce()).errors
found["ray"] = refusal(WorkerGroup)
found["transformer-engine"] = refusal(MegatronWorker, {"fp8": "blockwise"})
found["deep_ep"] = refusal(MegatronWorker, moe={"dispatcher": "deepep"}, parallel={"dp": 2, "ep": 2})
found["doctor"] = CliRunner().invoke(app, ["doctor"]).output
json.dump(found, open("found.json", "w"))
"""


def test_a_loss_can_be_checked_and_each_missing_package_is_named(tmp_path):
    ignore = shutil.ignore_patterns(".*", "build", "outputs", "*.egg-info", "__pycache__")
    checkout = shutil.copytree(Path(__file__).parents[1], tmp_path / "checkout", ignore=ignore)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, checkout]
    subprocess.run(build, check=True, timeout=120)
    venv.create(home := tmp_path / "bare", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not LEFT_OUT.match(entry.name):
            (site / entry.name).symlink_to(entry)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(site)
    save_model(tmp_path / "model", "moe")

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    subprocess.run([home / "bin" / "python", "-c", SCRIPT], cwd=tmp_path, env=environment, check=True, timeout=280)

    found = json.loads((tmp_path / "found.json").read_text())
    assert Path(found["file"]).is_relative_to(site)
    assert found["loaded"] == found["present"] == []
    assert "tp=2" in found["errors"]
    assert max(found["errors"].values()) < 1e-4
    for package in ("ray", "transformer-engine", "deep_ep"):
        assert re.search(rf"\b{package}\b", found[package])
    assert re.search(r"ray +- +FAILED +pip install 'ray>=", found["doctor"])
    assert re.search(r"transformer-engine +- +absent .*--no-build-isolation 'megatron-rl\[te\]", found["doctor"])
    assert re.search(r"sglang +- +absent .*megatron-rl\[sglang\]", found["doctor"])
