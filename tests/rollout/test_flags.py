import pytest

from megatron_rl import InputError
from megatron_rl.rollout import SGLangEngine
from megatron_rl.rollout.sglang.flags import check_flags, default_flags, records_routes
from megatron_rl.trainer.rollout_config import RolloutConfig

ROUTES = {"enable-return-routed-experts": True}


@pytest.mark.parametrize(
    ("flags", "device", "backend"),
    [
        (ROUTES, "cuda", "triton"),
        (ROUTES, "cpu", None),
        ({}, "cuda", None),
        ({**ROUTES, "--moe-runner-backend": "flashinfer_trtllm_routed"}, "cuda", "flashinfer_trtllm_routed"),
        ({**ROUTES, "moe_a2a_backend": "deepep"}, "cuda", None),
        (
            {**ROUTES, "moe_runner_backend": "experimental_sgl_trtllm", "enable_lora": True},
            "cuda",
            "experimental_sgl_trtllm",
        ),
        ({"moe_runner_backend": "flashinfer_trtllm"}, "cuda", "flashinfer_trtllm"),
    ],
)
def test_routes_on_a_gpu_get_a_backend_that_records_them_unless_the_user_chose(flags, device, backend):
    named = check_flags(flags)
    assert (named | default_flags(named, device)).get("moe_runner_backend") == backend


@pytest.mark.parametrize("backend", ["flashinfer_trtllm", "experimental_sgl_trtllm", "flashinfer_mxfp4"])
def test_a_backend_that_hides_the_routes_is_refused_before_anything_starts(backend, tmp_path):
    flags, message = {"moe-runner-backend": backend}, f"records no routes with moe_runner_backend={backend}"
    with pytest.raises(InputError, match=message):
        SGLangEngine.launch(tmp_path, flags=ROUTES | flags)
    with pytest.raises(ValueError, match=message):
        RolloutConfig(replay_routes=True, sglang={"flags": flags})


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({}, False),
        ({"enable_return_routed_experts": True}, True),
        ({"enable_return_routed_experts": True, "moe_runner_backend": "flashinfer_mxfp4"}, False),
    ],
)
def test_routes_are_recorded_with_the_flag_and_a_backend_that_shows_them(flags, wanted):
    assert records_routes(flags) is wanted


@pytest.mark.parametrize("value", ["redis://:secret@127.0.0.1", {"store": "http://127.0.0.1/a?b=1&api_key=secret"}])
def test_a_flag_with_a_secret_in_a_url_is_refused_and_not_quoted(value):
    with pytest.raises(InputError, match="flag tokenizer_path has a URL") as refusal:
        check_flags({"tokenizer-path": value})
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("options", [{"replicas": 10**9}, {"tp": 10**9}, {"replicas": 0}])
def test_a_count_of_servers_that_cannot_be_meant_is_refused_before_anything_starts(options, tmp_path):
    with pytest.raises(InputError, match=f"{next(iter(options))}=.* must be a whole number from 1 to"):
        SGLangEngine.launch(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flags": {"quantization": "fp8"}}, "not proven with SGLang's flag quantization"),
        ({"flags": {"kv-cache-dtype": "fp8_e4m3"}}, "not proven with SGLang's flag kv_cache_dtype"),
        ({"flags": {"mem_fraction_static": 0.7, "enable_lora": True}}, "not proven with SGLang's flag enable_lora"),
        ({"flags": {"enable_lora": False, "ep_size": 2}}, "not proven with SGLang's flag ep_size"),
        ({"flags": {"attention_backend": "fa3"}}, "sets SGLang's flag attention_backend to torch_native"),
        ({"flags": {"true-on-policy": True}}, "true_on_policy cannot be passed through"),
        ({"tp": 3}, r"tp is one of \(1, 2, 4, 8\), and not 3"),
    ],
)
def test_true_on_policy_mode_refuses_by_name_what_is_not_proven_before_anything_starts(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        SGLangEngine.launch(tmp_path, true_on_policy=True, **options)
