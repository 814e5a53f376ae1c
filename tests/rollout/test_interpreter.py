import json
import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch

from megatron_rl import InputError
from megatron_rl.rollout.sglang.interpreter import examine
from megatron_rl.rollout.sglang.preflight import survey
from megatron_rl.rollout.sglang.process import ServerProcess
from tests.support.interpreters import OTHER_NCCL, make_interpreter, site_packages
from tests.support.runs import make_run_folder, train_here

NOTE_ENVIRONMENT = "import json, os, sys; json.dump(dict(os.environ), open(sys.prefix + '/seen.json', 'w'))"


@pytest.mark.parametrize(
    ("flags", "given", "wanted"),
    [({}, None, None), ({"enable_memory_saver": True}, None, "1"), ({"enable_memory_saver": True}, "0", "0")],
)
def test_a_server_finds_its_own_programs_first_and_can_release_its_graphs(tmp_path, monkeypatch, flags, given, wanted):
    name = "SGLANG_MEMORY_SAVER_CUDA_GRAPH"
    monkeypatch.delenv(name, raising=False)
    if given:
        monkeypatch.setenv(name, given)
    python = make_interpreter(tmp_path, sglang=None)
    assert Path(python).is_symlink()
    (site_packages(tmp_path) / "note.pth").write_text(NOTE_ENVIRONMENT)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # a server that ends by itself leaves its log
    with closing(ServerProcess(python, flags, {})) as server:
        server.process.wait(60)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["PATH"] == f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    assert seen.get(name) == wanted


def test_a_bare_name_is_found_on_the_path_and_what_the_imports_print_is_ignored(tmp_path, monkeypatch):
    make_interpreter(tmp_path, "import atexit; atexit.register(print, 'Bye'); print('Hi', end=''); __version__ = '7'")
    monkeypatch.setenv("PATH", f"{tmp_path / 'empty'}:{tmp_path / 'bin'}")
    found = examine("python", nccl=False)
    assert (found.path, found.sglang, found.error) == (str(tmp_path / "bin" / "python"), "7", None)


@pytest.mark.parametrize("given", ["./python", "~/python", Path("./python")])
def test_a_path_may_start_here_or_at_home(tmp_path, monkeypatch, given):
    python = Path(make_interpreter(tmp_path, "__version__ = '7'"))
    monkeypatch.chdir(python.parent)
    monkeypatch.setenv("HOME", str(python.parent))
    [found] = survey(given, "cpu", nccl=False)
    assert (found.path, found.sglang) == (str(python), "7")


def test_the_nccl_that_is_loaded_counts_and_not_the_one_that_torch_was_compiled_with(tmp_path):
    library = tmp_path / "libnccl.so.2"
    compiler = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=b"int ncclGetVersion(int *code) { *code = 23102; return 0; }", check=True)
    python = make_interpreter(tmp_path, nccl=OTHER_NCCL)
    assert examine(python, nccl=True).nccl == "2.7.8"
    with (site_packages(tmp_path) / "torch.py").open("a") as module:
        module.write(f"import ctypes; ctypes.CDLL({str(library)!r})")
    assert examine(python, nccl=True).nccl == "2.31.2"


class ModelLoads(Exception):
    pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Raises `ModelLoads` if the run gets as far as building its workers."""

    def build(config):
        raise ModelLoads

    monkeypatch.chdir(make_run_folder(tmp_path))
    monkeypatch.setattr("megatron_rl.trainer.learner.WorkerGroup", build)
    return lambda *overrides: train_here("rollout.sglang.python=env/bin/python", *overrides)


@pytest.mark.parametrize(
    ("sglang", "cause"),
    [
        (None, "No module named 'sglang'"),
        ("raise OSError('libcudart.so.13 is missing')", "libcudart.so.13 is missing"),
        ("import os; os._exit(3)", "it ended with status 3"),
    ],
)
def test_a_run_whose_servers_lack_sglang_ends_before_the_model_loads(run, tmp_path, sglang, cause):
    with pytest.raises(InputError, match=r"env/bin/python on .* cannot run SGLang: No such file"):
        run()
    make_interpreter(tmp_path / "env", sglang)
    with pytest.raises(InputError, match=rf"{cause}.*pip install '\.\[sglang\]'.*rollout\.sglang\.python"):
        run()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ("device=auto", True),
        ("device=cuda rollout.sglang.colocate=true rollout.sglang.transport=process_group", True),
        ("device=cuda rollout.sglang.colocate=true", False),
        ("device=cuda rollout.sglang.transport=disk", False),
        ("device=cuda rollout.sglang.adapter_only=true lora.r=4", False),
        ("device=cpu", False),
    ],
)
def test_another_nccl_is_refused_only_where_the_weights_would_cross_it(run, tmp_path, monkeypatch, options, refused):
    make_interpreter(tmp_path / "env", nccl=OTHER_NCCL)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    message = r"has NCCL 2\.7\.8 and the trainer has .*rollout\.sglang\.transport"
    with pytest.raises(InputError, match=message) if refused else pytest.raises(ModelLoads):
        run(*options.split())
