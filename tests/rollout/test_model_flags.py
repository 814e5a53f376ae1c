"""What a server is told about its model, and which models and servers are refused. tests/sglang starts real ones."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from megatron_rl import InputError
from megatron_rl.bridges.served_names import unloadable_target
from megatron_rl.rollout import SGLangEngine, SGLangTeacher
from megatron_rl.rollout.sglang.config import SGLangConfig
from megatron_rl.rollout.sglang.model_flags import with_model_flags, with_router_dtype
from megatron_rl.rollout.sglang.quantization import quantized_by_checkpoint
from tests.support import recent
from tests.support.models import save_with_fp32_routers
from tests.support.servers import listening

OVERRIDES = "json_model_override_args"
REGULAR = ["linear_attention", "full_attention"] * 2


@pytest.fixture
def flags_for(tmp_path):
    def get(options, **flags):
        (tmp_path / "config.json").write_text(json.dumps(options))
        return with_model_flags(flags, tmp_path)

    return get


@contextmanager
def describing(path, **facts):
    info = {"model_path": str(path), "tokenizer_path": str(path), "max_req_input_len": 99, "tp_size": 1, "pp_size": 1}
    with listening(lambda request, body: (200, json.dumps(info | facts))) as url:
        yield url


@pytest.mark.parametrize(
    "options",
    [
        {"quantization_config": {"quant_method": "mxfp4"}},
        {"text_config": {"quantization_config": {"quant_method": "compressed-tensors"}}},
    ],
)
def test_a_server_without_weights_is_not_quantized(flags_for, tmp_path, options):
    assert quantized_by_checkpoint(tmp_path, flags_for(options))
    flags = flags_for(options, load_format="dummy")
    assert flags[OVERRIDES]["quantization_config"] is None
    assert quantized_by_checkpoint(tmp_path, flags) is None


def test_a_server_holds_deepseeks_routers_in_fp32_only_if_a_bf16_checkpoint_does(tiny, tmp_path):
    folder = Path(save_with_fp32_routers(tmp_path, "deepseek"))
    assert with_router_dtype({OVERRIDES: {"vocab_size": 5}}, folder)[OVERRIDES] == {
        "router_fp32": True,
        "vocab_size": 5,
    }
    assert with_router_dtype({OVERRIDES: {"router_fp32": False}}, folder)[OVERRIDES] == {"router_fp32": False}
    assert with_router_dtype({}, Path(tiny("deepseek"))) == {}


def test_the_routers_dtype_comes_from_the_files_that_the_trainer_reads(tmp_path):
    torch.save(recent.stored(save_with_fp32_routers(tmp_path, "deepseek")), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "._model.safetensors").write_bytes(b"what macOS leaves beside a copied file")
    assert with_router_dtype({}, tmp_path) == {OVERRIDES: {"router_fp32": True}}


def test_a_clone_without_its_weights_can_be_planned_and_served_empty(tiny, tmp_path):
    (tmp_path / "config.json").write_text(Path(tiny("deepseek"), "config.json").read_text())
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert SGLangConfig().check_servers(str(tmp_path), routes=False) is None
    assert with_router_dtype({"load_format": "dummy"}, tmp_path) == {"load_format": "dummy"}


def test_the_users_overrides_are_kept_and_win(flags_for):
    options = {"model_type": "qwen3_5", "text_config": {"layer_types": REGULAR}}
    given = json.dumps({"language_model_only": False, "text_config": {"vocab_size": 5}})
    wanted = {"language_model_only": False, "text_config": {"full_attention_interval": 2, "vocab_size": 5}}
    assert flags_for(options, **{OVERRIDES: given}) == {OVERRIDES: wanted}
    assert flags_for({"model_type": "qwen3"}, dtype="bfloat16") == {"dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"model_type": "mistral"}, "past 4096 tokens"),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8}, "past 8 tokens"),
        ({"model_type": "qwen3_5_text", "layer_types": [*REGULAR, "full_attention"]}, "no fixed interval"),
        ({"model_type": "qwen3_next", "mlp_only_layers": [1]}, "mlp_only_layers"),
        ({"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense", "sparse", "dense"]}, "mlp_layer_types"),
    ],
)
def test_a_model_that_sglang_would_serve_as_another_is_refused(flags_for, options, fault):
    with pytest.raises(InputError, match=fault):
        flags_for(options)


def test_a_window_that_no_sequence_outgrows_passes(flags_for):
    assert flags_for({"model_type": "mistral"}, context_length=4096) == {"context_length": 4096}
    assert flags_for({"model_type": "mistral", "sliding_window": None}) == {}
    assert flags_for({"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 8}) == {}


def test_a_running_server_that_misreads_its_model_is_refused(tmp_path, tiny):
    recent.cases()["gpt-oss"].config().save_pretrained(tmp_path)
    with describing(tmp_path) as url, pytest.raises(InputError, match=r'{"hidden_act_alpha": 1\.4}'):
        SGLangTeacher(url)
    flags = with_model_flags({"attention_backend": "torch_native"}, Path(tiny("deepseek")))
    with describing(tiny("deepseek"), **flags) as url, pytest.raises(InputError, match="torch_native"):
        SGLangEngine(url)


@pytest.mark.parametrize(
    ("name", "facts", "fault"),
    [("gemma4-moe", {}, "old scales"), ("gpt-oss", {"tp_size": 2, "device": "cpu"}, "one buffer")],
)
def test_an_update_that_a_server_might_not_follow_is_refused(tmp_path, name, facts, fault):
    recent.cases()[name].config().save_pretrained(tmp_path)
    with (
        describing(tmp_path, **with_model_flags(facts, tmp_path)) as url,
        SGLangEngine(url, transport="shared_memory") as engine,
        pytest.raises(InputError, match=fault),
    ):
        engine.begin_update(adapter_only=False)


def test_a_teacher_may_have_stacked_experts_and_a_tower(tmp_path, caplog):
    path = recent.save_case(tmp_path, "qwen3_5_moe", layer_types=REGULAR)
    caplog.clear()
    with describing(path, **with_model_flags({}, tmp_path)) as url:
        SGLangTeacher(url).shutdown()
    assert caplog.text == ""


def test_a_server_takes_its_dtype_from_the_text_config(tmp_path):
    config = recent.cases()["qwen3_5_moe"].config()
    config.text_config.dtype = "bfloat16"
    config.save_pretrained(tmp_path)
    with describing(tmp_path, dtype="auto", **with_model_flags({}, tmp_path)) as url, SGLangEngine(url) as engine:
        assert engine.dtype == "bfloat16"


def test_targets_that_sglang_would_drop_are_named():
    up, gate = "mixer.up_proj.weight", "mixer.gate_proj.weight"
    assert unloadable_target([up], [up]) is None
    assert unloadable_target([up], [up, gate]) == "up_proj without gate_proj"
    assert unloadable_target(["linear_attn.in_proj_z.weight"], []) == "a recurrent layer's in_proj_z"
