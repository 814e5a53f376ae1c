"""An FP8 update holds exactly the tensors that SGLang's own model classes register and load, for every family."""

import json
import math
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_rl.bridges import registry
from megatron_rl.rollout.sglang.fp8 import block_fp8, fp8_weights, update_shapes
from megatron_rl.rollout.sglang.model_flags import with_model_flags
from megatron_rl.rollout.sglang.process import command_line
from megatron_rl.rollout.sglang.served_config import OVERRIDES, served_options
from tests.sglang.test_families import save
from tests.support import fp8, servers
from tests.support.large_models import ARCHITECTURES

pytestmark = pytest.mark.sglang
SCRIPT = Path(__file__).parents[1] / "support/sglang_loader.py"
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "moe", "mixtral", "qwen2-moe", "glm", "deepseek", "deepseek-lite"]
FAMILIES += ["glm4-moe-lite", "kimi-k2", "kimi-k25", "minimax-m2", "gemma3", "gemma3-text", "gemma4-text"]
FAMILIES += ["nemotron-h", "nemotron-3", "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]
FAMILIES += ["deepseek-v32", "glm-dsa"]
_QKV = [f"model.layers.1.self_attn.{part}_proj" for part in "qkv"]
# By case: the family, and its `modules_to_not_convert`.
TINY = {name: (name, []) for name in FAMILIES} | {
    "a-router's-name-is-no-prefix": ("qwen2-moe", ["gate", "mlp.gate", "lm_head"]),
    "all-parts-of-one-layer": ("qwen3", _QKV),
    "no-start": ("mixtral", [*_QKV, "layers.2"]),
    "one-expert": ("moe", ["model.layers.1.mlp.experts.3.up_proj"]),
    "latents": ("deepseek", ["q_a_proj", "kv_a_proj_with_mqa", "model.layers.0.self_attn.kv_b_proj"]),
    "lite-latents": ("glm4-moe-lite", ["q_a_proj", "kv_a_proj_with_mqa"]),
    "shared-experts": ("glm", ["mlp.shared_experts"]),
    "kimi's-start": ("kimi-k25", ["language_model.model.layers.0", "model.layers.1.self_attn"]),
    "gemma's-start": ("gemma3", ["language_model.model.layers.0", "model.layers.1.self_attn"]),
    "backbone": ("nemotron-3", ["backbone.layers.0", "model.layers.1"]),
    "recurrent-gates": ("qwen3_5_moe", ["in_proj_a", "in_proj_b", "model.language_model.layers.1.self_attn"]),
    "fused-gates": ("qwen3_next", ["linear_attn.in_proj_ba"]),
}
REAL = ["Qwen/Qwen3-235B-A22B", "zai-org/GLM-4.5", "deepseek-ai/DeepSeek-V3", "Qwen/Qwen3.5-397B-A17B"]
FACTS = {"device": "cpu", "megatron_rl_plugin": True}
IN_CI = ["llama", "latents", "recurrent-gates", "one-expert"]


class Case(NamedTuple):
    folder: Path
    stage: object
    shapes: dict


def prepare(folder, name):
    if name in TINY:
        family, kept = TINY[name]
        save(folder, family, 0)
        flags = {OVERRIDES: {"quantization_config": fp8.stated(2, modules_to_not_convert=[*kept, "vision_tower"])}}
    else:  # it gets the launcher's own quantization_config
        folder.mkdir()
        options = {key: value for key, value in ARCHITECTURES[name].items() if key != "quantization_config"}
        options["architectures"] = [registry.FAMILIES[options["model_type"]].architecture]
        if "text_config" in options:  # as published
            rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
            options["text_config"] = options["text_config"] | {"full_attention_interval": 4, "rope_parameters": rope}
        (folder / "config.json").write_text(json.dumps(options))
        flags = {}
    flags = with_model_flags(flags, folder, "fp8")
    options = served_options(folder, flags)
    shapes = update_shapes(registry.read_config(folder), options["model_type"])
    stage = fp8_weights(block_fp8(options), shapes, options["model_type"], flags | FACTS, "It")
    flags |= {"model_path": str(folder), "device": "cpu", "skip_tokenizer_init": True}
    asked = {"arguments": command_line(flags), "report": str(folder / "report.json")}
    if name in TINY:
        torch.manual_seed(0)
        sent = fp8.by_stage(stage, {key: torch.randn(shape) for key, shape in shapes.items()})
        save_file({key: one.clone() for key, one in sent.items()}, folder / "sent")
        asked |= {"tensors": str(folder / "sent"), "loaded": str(folder / "loaded")}
    return Case(folder, stage, shapes), asked


@pytest.fixture(scope="module")
def cases(request, tmp_path_factory):
    """One interpreter builds the models of all the tests that were selected."""
    root = tmp_path_factory.mktemp("loader")
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    prepared = {name: prepare(root / str(at), name) for at, name in enumerate(names)}
    (root / "cases.json").write_text(json.dumps([asked for _, asked in prepared.values()]))
    subprocess.run([servers.sglang_python(), "-P", SCRIPT, root / "cases.json"], check=True, timeout=400)
    return {name: case for name, (case, _) in prepared.items()}


def registered(case):
    report = json.loads((case.folder / "report.json").read_text())
    assert "error" not in report, report["error"]
    return report["parameters"]


def marked(names):
    return [pytest.param(name, marks=() if name in IN_CI else pytest.mark.large) for name in names]


@pytest.mark.parametrize("name", marked(TINY))
def test_sglang_holds_every_fp8_value_and_scale_that_is_sent_and_no_other(cases, name):
    registered(case := cases[name])
    sent, loaded = load_file(case.folder / "sent"), load_file(case.folder / "loaded")

    def values(tensors):
        found = [one.flatten().view(torch.uint8) for one in tensors.values() if one.dtype == torch.float8_e4m3fn]
        return torch.cat(found).bincount(minlength=256)

    def scales(tensors):
        return torch.cat([one.flatten() for key, one in tensors.items() if key.endswith("_scale_inv")]).sort().values

    # They were NaN before, and the loader checks each shape.
    assert torch.equal(values(loaded), values(sent))
    torch.testing.assert_close(scales(loaded), scales(sent), rtol=0, atol=0)


@pytest.mark.parametrize("name", marked(REAL))
def test_a_real_model_has_as_many_fp8_values_and_scales_as_are_sent(cases, name):
    parameters, (_, stage, shapes) = registered(cases[name]), cases[name]
    values = [shape for shape, dtype in parameters.values() if dtype == "torch.float8_e4m3fn"]
    scales = [shape for key, (shape, dtype) in parameters.items() if key.endswith("_inv") and dtype == "torch.float32"]
    assert sum(map(math.prod, values)) == sum(math.prod(shapes[key]) for key in stage.names)
    blocks = (math.prod(math.ceil(size / 128) for size in shapes[key]) for key in stage.names)
    assert sum(map(math.prod, scales)) == sum(blocks)
    assert sum(map(math.prod, values)) > 0.98 * sum(map(math.prod, shapes.values()))
