"""On a Ray node that claims a GPU, which this driver does not see."""

import os
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import torch

from megatron_rl import InputError
from megatron_rl.compat.ray import loopback_ray
from megatron_rl.dispatch.cluster import Ranks
from megatron_rl.rollout.sglang.preflight import check_interpreter
from tests.support.interpreters import OTHER_NCCL, make_interpreter, site_packages

NCCL2 = "TORCH_DIST_USE_NCCL2"
# Notes the variable as it stands when a process first imports torch.
WATCH = f"""\
import os, sys

def watch(event, arguments):
    if event == "import" and arguments[0] == "torch":
        os.environ.setdefault("AT_TORCH_IMPORT", os.environ.get("{NCCL2}", "unset"))

sys.addaudithook(watch)
"""
NOTE_PARENT = "import os, sys; open(sys.prefix + '/by', 'w').write(str(os.getppid())); __version__ = '1.0.1'"


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watch")
    Path(folder, "sitecustomize.py").write_text(WATCH)
    path = f"{folder}:{os.environ['PYTHONPATH']}"
    with mock.patch.dict(os.environ, RAY_OVERRIDE_RESOURCES='{"GPU": 1}', PYTHONPATH=path), loopback_ray():
        yield


@pytest.mark.parametrize(("given", "wanted"), [(None, "0"), pytest.param("1", "1", marks=pytest.mark.slow)])
def test_torchs_eager_nccl_backend_is_off_before_a_rank_imports_torch(monkeypatch, given, wanted):
    monkeypatch.delenv(NCCL2, raising=False)
    if given:
        monkeypatch.setenv(NCCL2, given)
    with closing(Ranks(1, "cpu", None, 60)) as ranks:
        seen = ranks.wait([actor.apply.remote(lambda: os.environ["AT_TORCH_IMPORT"]) for actor in ranks._actors], 60)
    assert seen == [wanted]


def test_a_driver_without_a_gpu_has_the_nodes_compare_nccl(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"has NCCL 2\.7\.8 and the trainer has"):
        check_interpreter(make_interpreter(tmp_path, nccl=OTHER_NCCL), "auto", broadcasts=True)


@pytest.mark.slow
def test_a_driver_whose_own_nccl_differs_is_not_refused(tmp_path, monkeypatch):
    """The ranks use their node's torch. The servers' interpreter has that too, and notes who ran it."""
    python = make_interpreter(tmp_path, NOTE_PARENT)
    (site_packages(tmp_path) / "ours.pth").write_text(str(Path(torch.__file__).parents[1]))
    monkeypatch.setattr("megatron_rl.rollout.sglang.interpreter._versions", lambda python, *_: {"nccl": python})
    check_interpreter(python, "cuda", broadcasts=True)
    assert int((tmp_path / "by").read_text()) != os.getpid()
