import re
from importlib import metadata

import pytest
from typer.testing import CliRunner

from megatron_rl.cli import app
from megatron_rl.doctor import server
from megatron_rl.doctor.parity import transformer_engine_config, worker_configs
from megatron_rl.kernels import sets
from megatron_rl.rollout.sglang.interpreter import examine
from tests.support.interpreters import OTHER_NCCL, make_interpreter


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


def declare(folder, name, version):
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def test_a_sound_machine_passes():
    result = doctor()
    assert result.exit_code == 0, result.output
    assert re.search(rf"megatron-core +{re.escape(metadata.version('megatron-core'))} +ok", result.output)
    errors = {name: float(error) for name, error in re.findall(r"(\w*float\d+) +(\S+), of", result.output)}
    assert errors["float32"] < 1e-5 < errors["bfloat16"] < 0.05


def test_a_kernel_that_is_wrong_only_in_its_gradient_is_caught(monkeypatch):
    attention = sets.CPU_KERNELS.attention

    def faulty(query, key, *rest, **options):
        return attention(query, 1.01 * key - 0.01 * key.detach(), *rest, **options)

    monkeypatch.setattr(sets, "CPU_KERNELS", sets.CPU_KERNELS._replace(attention=faulty))
    result = doctor("device=cpu")
    assert result.exit_code == 1
    assert re.search(r"float32 .* FAILED in model\.layers\.\d\.self_attn\.k_", result.output)


def test_a_wrong_version_and_a_package_that_does_not_load_each_get_a_remedy(tmp_path, monkeypatch):
    for name, version in (("megatron_core", "0.15.0"), ("deep_ep", "1.2")):
        declare(tmp_path, name, version)
    (tmp_path / "deep_ep.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    declare(tmp_path, "transformer_engine", "2.20.2")
    monkeypatch.syspath_prepend(tmp_path)
    result = doctor()
    assert result.exit_code == 1
    assert re.search(r"megatron-core +0.15.0 +FAILED +pip install 'megatron-core.*>=0.16.1", result.output)
    assert re.search(r"deep_ep +1.2 +FAILED .*undefined symbol.*Reinstall it for torch", result.output)
    remedy = r"pip install --no-build-isolation 'transformer-engine\[pytorch\]<2"
    assert re.search(rf"transformer-engine +2.20.2 +FAILED +{remedy}", result.output)


def test_an_interpreter_without_sglang_fails_and_the_gradients_are_still_compared(tmp_path):
    python = make_interpreter(tmp_path, sglang=None)
    result = doctor("device=cpu", "--sglang-python", python)
    assert result.exit_code == 1
    assert re.search(rf"sglang +- +FAILED +{re.escape(python)} .*No module named 'sglang'", result.output)
    assert re.search(r"bfloat16 .* ok", result.output)


def test_another_nccl_and_a_missing_ninja_fail_only_on_a_gpu(tmp_path, monkeypatch):
    python = make_interpreter(tmp_path, nccl=OTHER_NCCL)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))

    def statuses(device):
        return {found.name: found.status for found in server.findings(examine(python, nccl=True), device)}

    assert statuses("cpu") == {"sglang": "ok", "NCCL": "unused", "ninja": "unused"}
    assert statuses("cuda") == {"sglang": "ok", "NCCL": "FAILED", "ninja": "FAILED"}
    (tmp_path / "bin" / "ninja").touch(0o755)
    assert statuses("cuda")["ninja"] == "ok"


def test_transformer_engine_gets_a_row_where_it_is_installed_on_cuda(tmp_path, monkeypatch):
    base, named = (worker_configs(tmp_path, [one])["bfloat16"] for one in ("parallel.tp=2", "model.layers=local"))
    declare(tmp_path, "transformer_engine", "2.11.0")
    monkeypatch.syspath_prepend(tmp_path)
    row = transformer_engine_config(base, "cuda")
    assert (row.model.layers, row.model.dtype, row.parallel.tp) == ("transformer_engine", "bfloat16", 2)
    assert transformer_engine_config(base, "cpu") is None
    assert transformer_engine_config(named, "cuda") is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=1", "does not take 'optimizer.lr=1'"),
        ("parallel.tpp=2", "Did you mean 'tp'"),
        ("parallel.tp=3", "does not divide the model's 8 attention heads"),
    ],
)
def test_a_bad_override_is_named(override, message):
    result = doctor(override)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.slow
def test_a_layout_of_several_ranks_runs_on_ray():
    result = doctor("parallel.tp=2", "parallel.ep=2")
    assert result.exit_code == 0, result.output
    assert "(tp=2 ep=2)" in result.output
