"""Running servers that could not serve a run are refused before they are used, and before the trainer loads."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from megatron_rl import InputError, MegatronWorker
from megatron_rl.cli import app
from tests.support.runs import RUN
from tests.support.servers import KEYS, engine, reporting
from tests.support.workers import config

pytestmark = pytest.mark.sglang


@pytest.fixture
def mxfp4(served, tmp_path):
    """The config.json of the served MoE's MXFP4 original, without weights."""
    options = json.loads(Path(served("moe").model, "config.json").read_text())
    options["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(options))
    return str(tmp_path / "model")


@pytest.fixture
def command(mxfp4, tmp_path, monkeypatch):
    """Run a command on a config that trains from `mxfp4` and replays routes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SGLANG_API_KEY", KEYS["api_key"])
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", KEYS["admin_api_key"])
    Path("run.yaml").write_text(RUN)
    Path("prompts.jsonl").write_text(json.dumps({"prompt": "say 1", "answer": 1}))
    return lambda name, url: CliRunner().invoke(
        app, [name, "run.yaml", "rollout.replay_routes=true", f"rollout.sglang={{urls: ['{url}']}}"]
    )


def assert_refused(command, url, message):
    for name in ("plan", "train"):
        result = command(name, url)
        assert (result.exit_code, f"{url} {message}" in result.output) == (2, True), result.output


@pytest.mark.parametrize("by", ["checkpoint", "flag"])
def test_a_quantized_server_is_sampled_from_but_never_updated(served, mxfp4, command, by):
    server = served("moe")
    facts, how = (
        ({"model_path": mxfp4}, "mxfp4, by the")
        if by == "checkpoint"
        else ({"quantization": "fp8"}, "quantization=fp8")
    )
    with reporting(server.url, **facts) as (url, routes), engine(url) as rollout:
        assert_refused(command, url, f"is quantized ({how}")
        with MegatronWorker(config(server.model)) as worker, pytest.raises(InputError, match="is quantized"):
            worker.update_weights(rollout)
        assert len(rollout.generate([[3]], max_new_tokens=1)) == 1
    assert set(routes) == {"/server_info", "/model_info", "/generate"}


def test_the_given_config_speaks_for_a_server_whose_own_cannot_be_read(served, mxfp4, tmp_path):
    with (
        reporting(served("moe").url, model_path=str(tmp_path / "absent")) as (url, _),
        engine(url, model=mxfp4) as rollout,
        pytest.raises(InputError, match="is quantized"),
    ):
        rollout.load_weights([], version=1)


def test_a_quantized_checkpoint_may_have_servers_of_a_copy_that_is_not_quantized(
    served, mxfp4, command, tmp_path, caplog
):
    result = command("plan", served("moe").url)
    assert (result.exit_code, caplog.text) == (0, ""), result.output
    with reporting(served("moe").url, model_path=str(tmp_path / "absent"), tokenizer_path=mxfp4) as (url, _):
        assert command("plan", url).exit_code == 0
    assert f"Whether {url} is quantized is unknown" in caplog.text


def test_a_server_whose_backend_hides_the_routes_is_not_asked_for_them(served, command):
    real, message = served("moe").url, "records no routes with moe_runner_backend=flashinfer_trtllm"
    with engine(real) as rollout:
        assert rollout._replicas.servers[0].facts["moe_runner_backend"] == "auto"  # so SGLang does report it
    with reporting(real, moe_runner_backend="flashinfer_trtllm") as (url, routes), engine(url) as rollout:
        assert_refused(command, url, message)
        with pytest.raises(InputError, match=message):
            rollout.generate([[3]], max_new_tokens=1, return_routes=True)
    assert "/generate" not in routes
