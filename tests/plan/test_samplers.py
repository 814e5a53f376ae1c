"""`plan` and the trainer refuse a quantized sampler from the config files alone: these folders hold no weights."""

import json
import socket
from pathlib import Path

import pytest
from typer.testing import CliRunner

from megatron_rl.cli import app
from tests.support.large_models import ARCHITECTURES

RUN = """\
model: {path: fp8}
device: cpu
data: {path: prompts.jsonl}
steps: 1
output_dir: out
"""
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
WINDOWED = {"use_sliding_window": True, "sliding_window": 64}


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, changes in (("bf16", {}), ("fp8", FP8), ("mxfp4", MXFP4), ("windowed", WINDOWED)):
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(ARCHITECTURES["Qwen/Qwen3-30B-A3B"] | changes))
    Path("run.yaml").write_text(RUN)
    Path("prompts.jsonl").write_text(json.dumps({"prompt": "say 1", "answer": 1}))
    return lambda name, *overrides: CliRunner().invoke(app, [name, "run.yaml", *overrides])


@pytest.mark.parametrize("name", ["plan", "train"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.path=mxfp4", "rollout.sglang={tp: 2}"], "quantized (mxfp4, by the quantization_config of"),
        (["model.path=mxfp4", "rollout.sglang={flags: {quantization: unquant}}"], "quantized (mxfp4, by the"),
        (["model.path=bf16", "rollout.sglang={flags: {quantization: fp8}}"], "flags has quantization=fp8"),
        (["model.path=bf16", "rollout.sglang={flags: {modelopt-quant: fp8}}"], "flags has modelopt_quant=fp8"),
    ],
    ids=["launched", "unquant", "flag", "modelopt"],
)
def test_a_sampler_that_would_be_quantized_is_refused(command, name, overrides, message):
    result = command(name, *overrides)
    assert (result.exit_code, message in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.path=bf16", "rollout.sglang={tp: 2}"],
        ["rollout.sglang={tp: 2}"],
        ["steps=0", "sft={steps: 1}", "rollout.sglang={tp: 2}"],
        [],
        ["model.path=windowed"],
        ["rollout.sglang={flags: {load_format: dummy, json_model_override_args: {quantization_config: null}}}"],
    ],
    ids=["bf16", "fp8", "no-sampler", "embedded", "embedded-with-a-window-that-sglang-ignores", "overridden"],
)
def test_other_runs_pass(command, overrides):
    result = command("plan", *overrides)
    assert result.exit_code == 0, result.output


def test_an_fp8_checkpoint_may_be_planned_with_servers_that_are_not_up_yet(command, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = command("plan", f"rollout.sglang={{urls: ['{url}']}}")
    assert result.exit_code == 0, result.output
    assert f"were not checked: {url} did not answer" in caplog.text


def test_a_run_on_pairs_plans_for_no_sampler(command):
    result = command("plan", "loss.name=dpo")
    assert result.exit_code == 0, result.output
    assert "takes 8 pairs" in result.output
    assert "generate" not in result.output
