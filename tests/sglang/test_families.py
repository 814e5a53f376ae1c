"""A real server of each recent family takes the Megatron trainer's weights, and then agrees with the trainer."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_rl import InputError, MegatronWorker, RolloutError, Sample
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import SGLangEngine, SGLangTeacher
from megatron_rl.rollout.sglang.checks import checksums
from megatron_rl.rollout.sglang.served_model import ServedModel
from tests.support import recent, servers
from tests.support.models import MODELS, save_model
from tests.support.workers import config

pytestmark = pytest.mark.sglang
SAMPLES = recent.tree_samples()[-4:]
STEM = [*SAMPLES[0].prompt.tolist(), *SAMPLES[0].response.tolist()[:40]]
PROMPTS = [[*STEM, 5, 6], [7]]
LIMIT = 2e-5
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
# SGLang knows only regular layers.
CHANGES = {
    "qwen3_5": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID | {"mlp_only_layers": []},
    "glm4-moe-lite": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "deepseek": {"rms_norm_eps": 1e-5},  # Moonlight's, which MLA's latent norms must have too
    "mistral": {"sliding_window": 256},
}
# SGLang takes a tower only as it was published, and transformers saves these two otherwise.
TOWER_NAMES = {
    "gemma3": {"vision_tower.": "vision_tower.vision_model."},
    "kimi-k25": {"model.mm_projector.": "mm_projector.", "encoder.patch_embed.": "patch_embed."},
}
# A launched server leaves the vision tower out, but one that a user has started may hold it.
WITH_TOWER = {"json_model_override_args": {"language_model_only": False}}
ROUTES = {"enable_return_routed_experts": True}


def save(folder, name, seed, **changes):
    saver = save_model if name in MODELS else recent.save_case
    path = saver(folder, name, seed, **CHANGES.get(name, {}) | changes)
    tensors = load_file(file := Path(path, "model.safetensors"))
    # SGLang holds the sinks in bf16, whatever its dtype.
    tensors |= {key: one.bfloat16().float() for key, one in tensors.items() if key.endswith(".sinks")}
    for saved, published in TOWER_NAMES.get(name, {}).items():
        tensors = {key.replace(saved, published): one for key, one in tensors.items()}
    save_file(tensors, file, {"format": "pt"})
    if name == "kimi-k25":
        options = json.loads((file := Path(path, "config.json")).read_text())
        sizes = {"vt_hidden_size": 16, "text_hidden_size": 32, "init_pos_emb_height": 2, "init_pos_emb_width": 2}
        file.write_text(json.dumps(options | {"vision_config": options["vision_config"] | sizes}))
    return path


@contextlib.contextmanager
def serving(path, **flags):
    with contextlib.closing(servers.start(path, **flags)) as process:
        yield process.wait(240)


def decoded(engine, **options):
    groups = engine.generate(PROMPTS, samples_per_prompt=2, max_new_tokens=14, stop_token_ids=[], **options)
    return [
        Sample(prompt=prompt, response=one.tokens, rollout_logprobs=one.logprobs, routed_experts=one.routed_experts)
        for prompt, group in zip(PROMPTS, groups, strict=True)
        for one in group
    ]


def cached_tokens(url, prompt):
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
    return servers.client(url).call("/generate", body, admin=False)["meta_info"]["cached_tokens"]


def gap(worker, samples, theirs):
    return float((torch.cat(worker.compute_logps(samples)) - theirs).abs().max())


def worst_gap(worker, engine, **options):
    """Of decoding, which comes first so that it would meet a stale cache, and of prefill."""
    samples = decoded(engine, **options)
    decoding = gap(worker, samples, torch.cat([one.rollout_logprobs for one in samples]))
    prefill = gap(worker, SAMPLES, servers.served_logprobs(engine.urls, SAMPLES))
    print(f"\nprefill {prefill:.1e}, decoding {decoding:.1e}")
    return max(prefill, decoding)


def large(name, flags):
    return pytest.param(name, flags, marks=pytest.mark.large, id=name + "-tp2" * ("tp_size" in flags))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("qwen3_5_moe", ROUTES | WITH_TOWER, id="qwen3_5_moe"),
        pytest.param("gpt-oss", ROUTES | {"dtype": "float32"}, id="gpt-oss"),
        pytest.param("deepseek", ROUTES, id="deepseek"),
        *(large(name, {}) for name in ("qwen3_5", "qwen3_5_text", "mistral", "nemotron-h")),
        *(large(name, {}) for name in ("gemma3", "gemma3-text", "gemma4-text")),
        *(large(name, ROUTES) for name in ("qwen3_5_moe_text", "qwen3_next", "minimax-m2", "gemma4-moe", "nemotron-3")),
        *(large(name, ROUTES) for name in ("deepseek-lite", "glm4-moe-lite", "kimi-k2", "kimi-k25")),
        *(large(name, {"tp_size": 2}) for name in ("qwen3_5", "deepseek")),
    ],
)
def test_a_server_follows_the_trainer(tmp_path, name, flags):
    # The server starts from other weights, so that every tensor must change, also one that is not trained.
    ours, theirs = save(tmp_path / "ours", name, 0), save(tmp_path / "theirs", name, 1)
    with (
        serving(theirs, **flags) as url,
        servers.engine(url) as engine,
        MegatronWorker(config(ours, optimizer={"lr": 0.01})) as worker,
    ):
        assert gap(worker, SAMPLES, servers.served_logprobs(url, SAMPLES)) > 0.5
        before = checksums(servers.client(url))
        cached_tokens(url, STEM)
        assert cached_tokens(url, [*STEM, 9]) == len(STEM)  # so an update has keys and recurrent states to flush
        worker.update_weights(engine)
        assert worst_gap(worker, engine) < LIMIT

        after = checksums(servers.client(url))
        towers = [key for key in before if key.startswith(("visual.", "vision_tower."))]
        assert bool(towers) == (name in ("qwen3_5_moe", "gemma3", "kimi-k25"))
        assert [key for key in towers if before[key] != after[key]] == []

        assert engine.can_return_routes == ("enable_return_routed_experts" in flags)
        if engine.can_return_routes:
            samples = decoded(engine, return_routes=True)
            _, chosen = worker.compute_logps([one.replace(routed_experts=None) for one in samples], return_routes=True)
            served = torch.cat([one.routed_experts for one in samples])
            assert torch.equal(served.sort().values, torch.cat(chosen).sort().values)

        old = torch.cat(worker.compute_logps(SAMPLES))
        worker.train_step(SAMPLES, GRPOLoss())
        assert gap(worker, SAMPLES, old) > 0.1
        worker.update_weights(engine)
        assert worst_gap(worker, engine) < (2e-3 if name == "gpt-oss" else LIMIT)  # its sinks are now rounded


@pytest.mark.large
@pytest.mark.parametrize("transport", ["process_group", "disk"])
def test_a_launched_server_starts_without_the_weights_of_a_quantized_checkpoint(tmp_path, transport):
    ours = save(tmp_path / "ours", "gpt-oss", 0)
    options = json.loads(Path(ours, "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    del options["dtype"]  # as published
    (tmp_path / "config.json").write_text(json.dumps(options))
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "float32"}
    sync = {"transport": transport, **({"folder": tmp_path / "sync"} if transport == "disk" else {})}
    with (
        SGLangEngine.launch(
            tmp_path, tp=2, flags=flags, python=servers.sglang_python(), api_key=servers.KEYS["api_key"], **sync
        ) as engine,
        MegatronWorker(config(ours)) as worker,
    ):
        with pytest.raises(InputError, match="has random weights"):
            decoded(engine)
        with pytest.raises(InputError, match="has random weights"):
            SGLangTeacher(engine.urls, api_key=engine.api_key)
        worker.update_weights(engine)
        assert worst_gap(worker, engine) < LIMIT


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_5", ["q_proj", "k_proj", "v_proj", "o_proj", "out_proj", "gate_proj", "up_proj", "down_proj"]),
        ("nemotron-h", ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"]),
        ("gpt-oss", ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("deepseek", ["q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "o_proj"]),
    ],
)
def test_an_adapter_goes_alone(tmp_path, name, targets):
    path = save(tmp_path, name, 0, intermediate_size=64)
    lora = {"r": 4, "lora_alpha": 8, "target_modules": targets}
    modules = "all" if "down_proj" in targets else targets  # on a CPU, SGLang cannot wrap experts
    with (
        serving(path, enable_lora=True, max_lora_rank=4, lora_target_modules=modules) as url,
        servers.engine(url) as engine,
        MegatronWorker(config(path, lora=lora, optimizer={"lr": 0.02})) as worker,
    ):
        worker.train_step(SAMPLES, GRPOLoss())
        assert gap(worker, SAMPLES, servers.served_logprobs(url, SAMPLES)) > 0.05
        worker.update_weights(engine, adapter_only=True)
        samples = decoded(engine)
        assert gap(worker, samples, torch.cat([one.rollout_logprobs for one in samples])) < LIMIT


@pytest.mark.large
def test_sparse_attention_is_refused_with_the_reason(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "glm_moe_dsa"}))
    with pytest.raises(RolloutError, match="cannot serve a glm_moe_dsa on a CPU"), serving(tmp_path):
        pass


@pytest.mark.large
@pytest.mark.parametrize("name", ["deepseek-v32", "glm-dsa"])
def test_an_update_has_the_tensors_that_a_gpu_server_of_sparse_attention_is_expected_to_take(tmp_path, name):
    path = recent.save_case(tmp_path, name)
    with MegatronWorker(config(path)) as worker:
        sent = {key: tuple(one.shape) for bucket in worker.export_weights() for key, one in bucket.items()}
    assert sent == ServedModel([], path).shapes
