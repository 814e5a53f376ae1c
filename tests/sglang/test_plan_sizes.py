"""What `plan` says of a sampler's GPU, against the models that SGLang builds at their real widths."""

import json
import subprocess

import pytest

from megatron_rl.bridges.registry import read_family
from megatron_rl.plan.parameters import Parameters
from megatron_rl.plan.samplers import Replica
from megatron_rl.rollout.sglang.config import SGLangConfig
from tests.support import servers, sglang_sizes
from tests.support.large_models import save_architectures

pytestmark = [pytest.mark.sglang, pytest.mark.large]

QWEN, GLM, DEEPSEEK = "Qwen/Qwen3-235B-A22B", "zai-org/GLM-4.5", "deepseek-ai/DeepSeek-V3"
QWEN_3_5, GPT_OSS = "Qwen/Qwen3.5-397B-A17B", "openai/gpt-oss-120b"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
LAYERS = 8
STARTS = {
    "shared-kv-heads": (QWEN, {"tp": 8}),
    "qwen-launcher": (QWEN, {"tp": 16, "ep": 16, "attention_dp": 4}),
    "qwen-fp8": (QWEN, {"tp": 8, "ep": 2, "quantization": "fp8"}),
    "glm-launcher": (GLM, {"tp": 32, "ep": 32, "attention_dp": 4}),
    "glm-head-in-groups": (GLM, {"tp": 16, "ep": 8, "attention_dp": 8, "flags": {"enable_dp_lm_head": True}}),
    "deepseek-launcher": (DEEPSEEK, {"tp": 16, "ep": 16, "attention_dp": 8, "quantization": "fp8"}),
    "deepseek-whole-dense": (DEEPSEEK, {"tp": 64, "ep": 64, "attention_dp": 8, "flags": {"moe_dense_tp_size": 1}}),
    "qwen3.5-launcher": (QWEN_3_5, {"tp": 32, "ep": 32, "attention_dp": 8}),
    "gpt-oss-launcher": (GPT_OSS, {"tp": 8}),
}
# With a part of SGLang's error, and of ours.
REFUSED = {
    "heads": (GLM, {"tp": 64, "ep": 32}, "total_num_heads % attn_tp_size", "96 attention heads"),
    "experts": (GLM, {"tp": 64, "ep": 64, "attention_dp": 8}, "experts % ep_size", "160 experts"),
    "fp8-shared": (
        DEEPSEEK,
        {"tp": 32, "ep": 32, "attention_dp": 8, "quantization": "fp8", "flags": {"moe_dense_tp_size": 1}},
        "output_partition_size = 64",
        "2048 columns of the shared expert into whole FP8 blocks",
    ),
}


def arguments(folder, config):
    flags = {"tp_size": config.tp, "ep_size": config.ep, "attn_dp_size": config.attention_dp, **config.flags}
    flags |= {"model_path": folder, "dtype": "bfloat16", "load_format": "dummy", "device": "cpu"}
    flags |= {"skip_tokenizer_init": True, "max_total_tokens": 8192, "context_length": 1024}
    words = [[f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)] for name, value in flags.items()]
    return [word for flag in words for word in flag]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each case's family, its replica by `plan`, and what SGLang reports."""
    root = save_architectures(tmp_path_factory.mktemp("sizes"), num_hidden_layers=LAYERS)
    cases, planned = [], {}
    for case, (name, options, *_) in (STARTS | REFUSED).items():
        family, config = read_family(str(root / name)), SGLangConfig(**options)
        served = json.loads((root / name / "config.json").read_text()) | {"architectures": [family.architecture]}
        served = type(family.whole_config).from_dict(served).to_dict() | {"dtype": "bfloat16"}
        served.pop("quantization_config", None)
        served |= {"quantization_config": FP8} if config.quantization else {}
        if name == DEEPSEEK:  # the published configs have these, and transformers does not write them
            served |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        if text := served.get("text_config"):
            served["language_model_only"], text["full_attention_interval"] = True, 4
            text |= {f"{name}_cpu": text[name] for name in ("linear_num_key_heads", "linear_num_value_heads")}
        (root / case).mkdir()
        (root / case / "config.json").write_text(json.dumps(served))
        planned[case] = family, Replica(config, str(root / case), Parameters(family).served, 2, 80)
        cases.append({"tp": config.tp, "report": f"{root / case}.json", "arguments": arguments(root / case, config)})
    (root / "cases.json").write_text(json.dumps(cases))
    subprocess.run([servers.sglang_python(), "-P", sglang_sizes.__file__, root / "cases.json"], check=True, timeout=400)
    return lambda case: (*planned[case], json.loads((root / f"{case}.json").read_text()))


@pytest.mark.parametrize("case", STARTS)
def test_a_gpu_holds_the_weights_and_the_cache_that_the_plan_says(built, case):
    family, replica, found = built(case)
    assert "error" not in found, found["error"]
    assert list(replica.layout_problems()) == []
    made_on_loading = 0
    if rank := getattr(family.hf, "kv_lora_rank", 0):  # MLA's copy for decoding is no parameter
        made_on_loading = 2 * LAYERS * rank * 128 * 256 // replica.layout.attention_tp
    assert replica.weight_bytes - made_on_loading == pytest.approx(found["bytes"], rel=0.005)
    entries = replica.model.cache_entries(replica.layout)
    assert entries.full + entries.windowed == found["cached"]


@pytest.mark.parametrize("case", REFUSED)
def test_plan_refuses_what_sglang_cannot_build(built, case):
    _, replica, found = built(case)
    *_, theirs, ours = REFUSED[case]
    assert theirs in found["error"]
    assert ours in "".join(replica.layout_problems())
