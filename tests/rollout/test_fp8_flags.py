"""What FP8 rollouts launch and refuse, from the config.json of real models."""

import json
import logging

import pytest

from megatron_rl import InputError
from megatron_rl.rollout.sglang.config import SGLangConfig
from megatron_rl.rollout.sglang.model_flags import with_model_flags
from megatron_rl.rollout.sglang.quantization import launch_quantization, with_quantization
from megatron_rl.rollout.sglang.served_config import OVERRIDES
from megatron_rl.rollout.sglang.served_model import check_running
from megatron_rl.rollout.sglang.server import Server
from tests.support.fp8 import stated
from tests.support.large_models import ARCHITECTURES

QWEN, GLM, DEEPSEEK = "Qwen/Qwen3-30B-A3B", "zai-org/GLM-4.5", "deepseek-ai/DeepSeek-V3"
FP8 = {"quantization_config": stated()}


@pytest.fixture
def folder(tmp_path_factory):
    def save(name, **changes):
        path = tmp_path_factory.mktemp("model")
        fewer = {"num_hidden_layers": 4} | ({} if "oss" in name else {"n_routed_experts": 8, "num_experts": 8})
        groups = {"n_group": 1, "topk_group": 1} if name == DEEPSEEK else {}
        (path / "config.json").write_text(json.dumps(ARCHITECTURES[name] | fewer | groups | changes))
        return path

    return save


def running(path, url="http://a", **facts):
    known = {"model_path": str(path), "quantization": None, "dp_size": 1, "device": "cuda"}
    unset = dict.fromkeys(["disable_shared_experts_fusion", "megatron_rl_plugin"])
    return Server(url=url, timeout=1, facts=known | unset | facts)


def test_an_unquantized_checkpoint_is_launched_without_weights_and_in_blocks(folder):
    flags = with_model_flags({"tp_size": 2}, folder(QWEN), "fp8")
    assert flags == {
        "tp_size": 2,
        "load_format": "dummy",
        OVERRIDES: {"quantization_config": stated(modules_to_not_convert=[])},
    }


def test_an_fp8_checkpoint_stays_in_fp8_unless_the_user_asks_for_no_weights(folder):
    path = folder(QWEN, **FP8)
    assert launch_quantization(path, {}, None) == "fp8"
    assert with_model_flags({"load_format": "dummy"}, path, "fp8") == {"load_format": "dummy"}  # as a relaunch does
    assert launch_quantization(path, {"load_format": "dummy"}, None) is None


def test_experts_whose_shards_end_inside_a_block_get_the_kernel_that_takes_them(folder):
    assert with_model_flags({"tp_size": 4}, folder(QWEN), "fp8")["moe_runner_backend"] == "triton"  # 768 / 4
    assert "moe_runner_backend" not in with_model_flags({"tp_size": 4, "ep_size": 4}, folder(QWEN), "fp8")


def test_other_modules_that_fill_no_blocks_stay_unquantized_and_are_named(folder, caplog):
    with caplog.at_level(logging.WARNING):  # the dense MLP is GLM-4.5-Air's
        flags = with_model_flags({"tp_size": 8, "ep_size": 8}, folder(GLM, intermediate_size=10944), "fp8")
    kept = [f"mlp.{shared}{name}_proj" for shared in ("", "shared_experts.") for name in ("down", "gate_up")]
    assert flags[OVERRIDES]["quantization_config"]["modules_to_not_convert"] == kept
    assert flags["disable_shared_experts_fusion"]
    assert "mlp.down_proj has a side on each rank that does not fill its blocks: 1368" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        (QWEN, {}, {"tp": 16}, "mlp.experts has .* 48 is no multiple of 128. Lower tp or raise ep"),
        (QWEN, {}, {"tp": 4, "flags": {"moe_runner_backend": "deep_gemm"}}, "192 is no multiple"),
        (QWEN, {"moe_intermediate_size": 200}, {}, "Serve the model unquantized"),
        (DEEPSEEK, {}, {"tp": 32, "ep": 8}, "576 is no multiple of 128. Lower tp"),
        (DEEPSEEK, {}, {"tp": 32, "ep": 8, "flags": {"moe_dense_tp_size": 1}}, "shared_experts.* 64 is no multiple"),
        (DEEPSEEK, {"q_lora_rank": 1472}, {}, "1472 is no multiple"),
        ("openai/gpt-oss-120b", {"layer_types": None}, {}, "stacked in one tensor"),
        (QWEN, {"quantization_config": stated(modules_to_not_convert=["q_proj"])}, {}, "has only some"),
        (QWEN, {}, {"adapter_only": True}, "no base for adapter_only"),
        (QWEN, {}, {"flags": {"load_format": "auto"}}, "Remove the flag load_format=auto"),
        (QWEN, {}, {"flags": {"quantization": "fp8"}}, "set rollout.sglang.quantization=fp8"),
        (QWEN, {}, {"flags": {OVERRIDES: {"quantization_config": None}}}, "contradicts"),
    ],
)
def test_what_cannot_work_is_refused_before_a_launch(folder, name, changes, options, message):
    with pytest.raises(InputError, match=message):
        SGLangConfig(quantization="fp8", **options).check_servers(str(folder(name, **changes)), routes=False)


@pytest.mark.parametrize("changes", [{}, FP8], ids=["asked-for", "by-checkpoint"])
def test_the_trainer_is_told_of_fp8_and_true_on_policy_mode_is_refused(folder, changes):
    path, options = str(folder(QWEN, **changes)), SGLangConfig(quantization=None if changes else "fp8")
    assert options.check_servers(path, routes=False) == "fp8"
    with pytest.raises(InputError, match="True On-Policy mode needs the trainer's own weights"):
        options.check_servers(path, routes=False, true_on_policy=True)


@pytest.mark.parametrize("flag", [None, "fp8"], ids=["hopper", "blackwell"])
def test_a_running_server_of_an_fp8_checkpoint_takes_updates(folder, flag):
    server = running(folder(QWEN, **FP8), quantization=flag)
    assert with_quantization(server).facts["fp8"] == stated()
    assert check_running([server]) == "fp8"
    assert check_running([running(folder(QWEN))]) is None


@pytest.mark.parametrize(
    ("options", "facts", "message"),
    [
        (None, {"quantization": "fp8"}, r"is quantized \(quantization=fp8"),
        (stated(), {"quantization": "w8a8_fp8"}, "is quantized"),
        (stated(weight_block_size=None), {}, "is quantized"),
        (stated(quant_method="mxfp8"), {}, "is quantized"),
        (stated(32), {}, "only .128, 128. takes updates"),
        (stated(modules_to_not_convert=["shared_experts"]), {}, "--disable-shared-experts-fusion"),
    ],
)
def test_any_other_running_server_is_refused(folder, options, facts, message):
    with pytest.raises(InputError, match=message):
        check_running([running(folder(GLM, quantization_config=options), **facts)])


def test_a_llama_needs_the_plugin_that_loads_its_scales(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, **FP8}))
    assert check_running([running(tmp_path, megatron_rl_plugin=True)]) == "fp8"
    with pytest.raises(InputError, match="would drop the FP8 scales"):
        check_running([running(tmp_path)])


def test_replicas_must_be_quantized_alike(folder):
    with pytest.raises(InputError, match="http://a and http://b are not quantized alike"):
        check_running([running(folder(QWEN)), running(folder(QWEN, **FP8), "http://b")])
