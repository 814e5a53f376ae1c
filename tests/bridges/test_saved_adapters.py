"""Adapters as other releases of peft and other tools save them, against the installed peft."""

import json
import re
from fractions import Fraction

import huggingface_hub
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from megatron_rl import InputError, MegatronWorker
from tests.support import reference
from tests.support.adapters import factors, random_adapter
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
SAMPLES = make_samples()[:4]
TARGETS = {"target_modules": ["q_proj", "down_proj"]}
WEIGHTS = "adapter_model.safetensors"


def edit(folder, keep=lambda key: True, add=None, **entries):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": True} | entries))
    kept = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items() if keep(key)}
    save_file(kept | (add or {}), folder / WEIGHTS)


def assert_loads_as_in_peft(path, folder):
    """Return the worker's factors. What it saves must load in peft too."""
    wanted = reference.logprobs(PeftModel.from_pretrained(reference.load(path), folder), SAMPLES)
    assert not torch.allclose(torch.cat(wanted), torch.cat(reference.logprobs(reference.load(path), SAMPLES)))
    with MegatronWorker(config(path, lora=folder)) as worker:
        reference.assert_logprobs_close(worker.compute_logps(SAMPLES), wanted)
        worker.save_adapter(folder / "again")
        held = factors(worker)
    again = PeftModel.from_pretrained(reference.load(path), folder / "again")
    reference.assert_logprobs_close(reference.logprobs(again, SAMPLES), wanted)
    return held


IDLE = {
    "empty": {
        **{key: [] for key in ("modules_to_save", "exclude_modules", "layers_to_transform", "target_parameters")},
        **{key: [] for key in ("layer_replication", "alora_invocation_tokens", "layers_pattern")},
        **{key: {} for key in ("megatron_config", "trainable_token_indices", "auto_mapping")},
    },
    "null": dict.fromkeys(["loftq_config", "use_dora", "use_rslora", "fan_in_fan_out", "megatron_core", "task_type"]),
    "unknown": {"enable_lora": None, "merge_weights": False, "unsloth_fixed": True, "lorap_lr_ratio": 16},
    "other layers": {"fan_in_fan_out": True, "use_qalora": True, "qalora_group_size": 32, "ensure_weight_tying": True},
    "labels": {"task_type": "FEATURE_EXTRACTION", "inference_mode": True, "runtime_config": {}, "lora_dropout": 0.1},
    "no match": {
        "modules_to_save": ["score", "act_fn"],
        "target_modules": ["q_proj", "down_proj", "c_attn"],
        "rank_pattern": {"wte": 7},
        "bias": "all",
    },
    "eva": {"init_lora_weights": "eva", "eva_config": {"rho": 1.0}, "bias": "lora_only"},
    "nora": {"init_lora_weights": "nora", "loftq_config": {"loftq_bits": 4}},
    "lora_ga": {"init_lora_weights": "lora_ga", "lora_ga_config": {"direction": "ArBr"}},
}


@pytest.mark.parametrize("case", IDLE)
def test_entries_without_effect_are_accepted(tiny, tmp_path, case):
    random_adapter(tiny("llama"), tmp_path, TARGETS)
    edit(tmp_path, **IDLE[case])
    assert_loads_as_in_peft(tiny("llama"), tmp_path)


@pytest.mark.parametrize(
    "entry",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"bias": "lora_only"},
        {"modules_to_save": ["norm"]},
        {"trainable_token_indices": [0]},
        {"layer_replication": [[0, 2], [1, 4]]},
        {"alora_invocation_tokens": [3]},
        *({"init_lora_weights": name} for name in ("pissa", "pissa_niter_4", "olora", "corda", "mica")),
    ],
    ids=str,
)
def test_entries_that_change_the_model_are_refused_by_name(tiny, tmp_path, entry):
    random_adapter(tiny("qwen2"), tmp_path, TARGETS)
    edit(tmp_path, **entry)
    [(key, value)] = entry.items()
    with pytest.raises(InputError, match=re.escape(f"{key}={value!r} is not supported") + ".*merge_and_unload"):
        MegatronWorker(config(tiny("qwen2"), lora=tmp_path))


def test_a_pickle_loads_if_it_holds_only_tensors(tiny, tmp_path):
    _, saved = random_adapter(tiny("llama"), tmp_path, TARGETS)
    (tmp_path / WEIGHTS).unlink()
    with pytest.raises(InputError, match=r"has no adapter_model\.safetensors or adapter_model\.bin"):
        MegatronWorker(config(tiny("llama"), lora=tmp_path))
    torch.save({key: torch.nn.Parameter(one.half()) for key, one in saved.items()}, tmp_path / "adapter_model.bin")
    assert_loads_as_in_peft(tiny("llama"), tmp_path)
    torch.save(saved | {"object": Fraction(1, 2)}, tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match=r"(?s)adapter_model\.bin cannot be read.*[Ww]eights.only"):
        MegatronWorker(config(tiny("llama"), lora=tmp_path))


@pytest.mark.parametrize(
    ("name", "left_out"), [("qwen2-moe", None), ("qwen2-moe", r"gate\."), ("granite", None), ("glm", r"\.experts\.")]
)
def test_a_config_that_still_says_all_linear_takes_the_gates_that_its_file_holds(tiny, tmp_path, name, left_out):
    _, saved = random_adapter(tiny(name), tmp_path, {"target_modules": "all-linear"})
    kept = {key for key in saved if not (left_out and re.search(left_out, key))}
    edit(tmp_path, kept.__contains__, target_modules="all-linear", target_parameters=None)
    held = assert_loads_as_in_peft(tiny(name), tmp_path)
    assert held.keys() == (saved.keys() if name == "glm" else kept)


@pytest.mark.parametrize("name", ["moe", "mixtral"])
def test_an_adapter_of_transformers_4_has_factors_for_each_expert_and_the_router(tiny, tmp_path, name):
    random_adapter(tiny(name), tmp_path, {"target_modules": ["q_proj"]})
    random, old, leaves = torch.Generator().manual_seed(0), {}, set()
    for key, weight in load_file(f"{tiny(name)}/model.safetensors").items():
        if weight.ndim == 2 and ".layers." in key:
            module, (outputs, inputs) = f"base_model.model.{key.removesuffix('.weight')}", weight.shape
            old[f"{module}.lora_A.weight"] = torch.randn(3, inputs, generator=random) / 5
            old[f"{module}.lora_B.weight"] = torch.randn(outputs, 3, generator=random) / 5
            leaves.add(key.split(".")[-2])
    edit(tmp_path, add=old, target_modules=sorted(leaves), target_parameters=None)
    assert_loads_as_in_peft(tiny(name), tmp_path)


@pytest.mark.parametrize("lost", ["layers.2.", "q_proj.lora_B", "lora_"])
def test_an_adapter_that_lost_some_factors_is_refused(tiny, tmp_path, lost):
    random_adapter(tiny("llama"), tmp_path, TARGETS)
    edit(tmp_path, lambda key: lost not in key)
    with pytest.raises(InputError, match="has shape None, but the configs imply"):
        MegatronWorker(config(tiny("llama"), lora=tmp_path))


@pytest.mark.parametrize(("name", "bias"), [("qwen3-tied", "none"), ("deepseek", "all")])
def test_tensors_of_the_base_may_be_saved_too_unless_they_differ(tiny, tmp_path, name, bias):
    model, _ = random_adapter(tiny(name), tmp_path, {"target_modules": ["o_proj"], "bias": bias})
    model.save_pretrained(tmp_path, save_embedding_layers=True, safe_serialization=False)
    (tmp_path / WEIGHTS).unlink()
    assert_loads_as_in_peft(tiny(name), tmp_path)
    saved = torch.load(tmp_path / "adapter_model.bin")
    saved["base_model.model.lm_head.weight"][-1] += 1
    torch.save(saved, tmp_path / "adapter_model.bin")
    options = config(tiny(name), lora=tmp_path, parallel={"tp": 2})

    def run():
        with pytest.raises(InputError, match=r"weight, which is not a LoRA factor or a copy of the base's"):
            MegatronWorker(options)
        return True

    assert on_ranks(2, run) == [True, True]


@pytest.mark.parametrize(("name", "targets"), [("llama", ["q_proj"]), ("qwen3-tied", ["q_proj", "lm_head"])])
@pytest.mark.parametrize("dtypes", [[torch.bfloat16], [torch.half], [torch.bfloat16, torch.float32]], ids=str)
def test_embeddings_that_were_only_rounded_replace_those_of_the_base(tiny, tmp_path, name, targets, dtypes):
    model, _ = random_adapter(tiny(name), tmp_path, {"target_modules": targets})
    for dtype in dtypes:
        model.to(dtype)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_loads_as_in_peft(tiny(name), tmp_path)


def test_tensors_for_which_the_model_has_no_place_are_ignored(tiny, tmp_path):
    random_adapter(tiny("llama"), tmp_path, TARGETS)
    attention = "base_model.model.model.layers.0.self_attn"
    names = [
        f"{attention}.rotary_emb.inv_freq",
        f"{attention}.q_proj.weight",
        "v_head.summary.weight",
        "lm_head.weight",
    ]
    edit(tmp_path, add={name: torch.ones(32, 32) for name in names})
    assert_loads_as_in_peft(tiny("llama"), tmp_path)


@pytest.mark.parametrize(
    ("name", "trained"),
    [("qwen2-tied", "k_proj.base_layer.bias"), ("glm", "gate_up_proj"), ("granite", "router.weight")],
)
def test_a_whole_state_dict_loads_unless_the_base_in_it_has_changed(tiny, tmp_path, name, trained):
    model, _ = random_adapter(tiny(name), tmp_path, {"target_modules": "all-linear"})
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    save_file(state, tmp_path / WEIGHTS)
    assert_loads_as_in_peft(tiny(name), tmp_path)
    state[next(key for key in reversed(state) if key.endswith(trained))].view(-1)[-1] += 0.1
    save_file(state, tmp_path / WEIGHTS)
    with pytest.raises(InputError, match="not a LoRA factor or a copy of the base's"):
        MegatronWorker(config(tiny(name), lora=tmp_path))


@pytest.mark.parametrize("safetensors", [True, False])
def test_an_adapter_may_be_named_as_on_the_hub(tiny, tmp_path, monkeypatch, safetensors):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--me--adapter", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    model, _ = random_adapter(tiny("llama"), tmp_path / "scratch", TARGETS)
    model.save_pretrained(repository / "snapshots" / commit, safe_serialization=safetensors)
    with MegatronWorker(config(tiny("llama"), lora="me/adapter")) as worker:
        reference.assert_logprobs_close(worker.compute_logps(SAMPLES), reference.logprobs(model, SAMPLES))
    for name in ("me/adaptor", "out/run/adapter"):
        with pytest.raises(InputError, match=f"lora={name!r} is neither a folder .* nor an adapter that the hub"):
            MegatronWorker(config(tiny("llama"), lora=name))
