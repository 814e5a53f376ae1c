"""Towers, placeholder tokens and quantized weights, in whole models."""

import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.bridges import read_family
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.losses import ValueLoss
from megatron_rl.rollout import EmbeddedEngine
from tests.support import recent, reference, runs
from tests.support.quantized import INT4, int4, mxfp4
from tests.support.recent import gpt_oss
from tests.support.workers import config, sharded, weights

SAMPLES = recent.tree_samples()[3:6]
large = [pytest.mark.slow, pytest.mark.large]


def rewritten(source, folder, tensors=None, change=lambda options: None):
    shutil.copytree(source, folder)
    options = json.loads((folder / "config.json").read_text())
    change(options)
    (folder / "config.json").write_text(json.dumps(options))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def assert_agrees(engine, worker, prompt=(4, 9, 2)):
    [[drawn]] = engine.generate([prompt], max_new_tokens=6, stop_token_ids=[])
    [ours] = worker.compute_logps([Sample(prompt=prompt[:1], response=[*prompt[1:], *drawn.tokens])])
    torch.testing.assert_close(ours[-6:], torch.tensor(drawn.logprobs), rtol=0, atol=1e-4)


def test_kimi_k25_in_int4_is_trained_served_and_saved_as_the_values_that_it_stands_for(saved, tmp_path):
    meant = recent.stored(saved("kimi-k25"))
    stored = dict(meant)
    for name in [name for name in meant if ".experts." in name]:
        packed, meant[name] = int4(name, stored.pop(name))
        stored |= packed
    folder = rewritten(
        saved("kimi-k25"), tmp_path / "int4", stored, lambda one: one["text_config"].update(quantization_config=INT4)
    )
    with MegatronWorker(config(folder)) as worker:
        assert_agrees(EmbeddedEngine(folder, dtype="float32", device="cpu"), worker)
        worker.save_hf(tmp_path / "saved")
    assert_equal(recent.stored(tmp_path / "saved"), meant)
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()


@pytest.mark.slow
def test_fsdp_and_the_embedded_engine_read_mxfp4(tmp_path):
    transformers.GptOssForCausalLM(gpt_oss.config(intermediate_size=64)).save_pretrained(tmp_path / "plain")
    meant = recent.stored(tmp_path / "plain")
    stored = dict(meant)
    for name in [name for name in meant if name.endswith(("gate_up_proj", "down_proj"))]:
        packed, meant[name] = mxfp4(name, stored.pop(name).shape)
        stored |= packed
    options = {"quantization_config": {"quant_method": "mxfp4"}}
    folder = rewritten(tmp_path / "plain", tmp_path / "mxfp4", stored, lambda one: one.update(options))
    with MegatronWorker(sharded(folder, ranks=1)) as worker:
        assert_equal(weights(worker), meant)
        assert_agrees(EmbeddedEngine(folder, dtype="float32", device="cpu"), worker)


def test_a_saved_kimi_k2_loads_without_its_code(saved, tmp_path):
    with MegatronWorker(config(saved("kimi-k2"))) as worker:
        worker.save_hf(tmp_path)
    assert type(transformers.AutoConfig.from_pretrained(tmp_path)) is transformers.DeepseekV3Config


@pytest.mark.parametrize("name", [pytest.param("gemma3", marks=large), pytest.param("qwen3_5_moe", marks=large)])
def test_the_embedded_engine_takes_fsdps_update_which_has_the_towers_too(saved, name):
    engine = EmbeddedEngine(saved(name, seed=1), dtype="float32", device="cpu")
    with MegatronWorker(sharded(saved(name), ranks=1)) as worker:
        worker.update_weights(engine)
        assert_agrees(engine, worker)


@pytest.mark.parametrize(
    "name", ["gemma4-moe", *(pytest.param(name, marks=large) for name in ("gemma3", "qwen3_5", "kimi-k25"))]
)
def test_a_placeholder_is_refused_in_a_prompt_and_is_a_plain_token_in_a_response(saved, tmp_path, name):
    option = "image_token_index" if name == "gemma3" else "image_token_id"
    folder = rewritten(saved(name), tmp_path / "model", change=lambda options: options.update({option: 9}))
    with MegatronWorker(config(folder)) as worker:
        with pytest.raises(InputError, match=r"samples\[0\]\.prompt\[1\] is token id 9, which stands for an image"):
            worker.compute_logps([Sample(prompt=[4, 9], response=[2])])
        assert_agrees(EmbeddedEngine(folder, dtype="float32", device="cpu"), worker, prompt=(4, 9, 2))


@pytest.mark.slow
def test_the_trainer_drops_a_prompt_with_a_placeholder_and_goes_on(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(runs.make_run_folder(tmp_path))
    tokens = {"image_token_id": 9}  # the word "3"
    runs.save_tokenizer(rewritten(saved("kimi-k25"), tmp_path / "kimi", change=lambda options: options.update(tokens)))
    with runs.in_this_process():
        lines = runs.train_here("model.path=kimi", "steps=3", "rollout.max_new_tokens=16")
    assert len(lines) == 3
    assert "Dropped 1: the prompt has the token for an image" in "".join(capsys.readouterr())


def test_lora_leaves_out_a_tower_whose_matrices_have_the_same_names(saved, tmp_path):
    family, model = read_family(saved("gemma3")), recent.load("gemma3", saved("gemma3"))
    wanted = {f"language_model.model.layers.{at}.self_attn.q_proj.weight" for at in range(len(family.layer_specs))}
    assert PeftTargets({"target_modules": ["q_proj"]}, family).targets.keys() == wanted
    with pytest.raises(InputError, match="'fc1', which matches nothing in this model outside its untrained towers"):
        PeftTargets({"target_modules": ["q_proj", "fc1"]}, family)

    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path)
    assert len(PeftTargets(str(tmp_path), family).load()[0]) == 2 * len(wanted)
    next(one for key, one in adapted.named_parameters() if "vision_tower" in key and "lora_B" in key).data += 1
    adapted.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"vision_tower.*adapts a tower"):
        PeftTargets(str(tmp_path), family).load()


@pytest.mark.parametrize("name", [pytest.param(name, marks=large) for name in ("gemma3", "qwen3_5")])
def test_an_adapter_on_the_vocabulary_merges_into_a_model_with_towers(saved, tmp_path, name):
    """Gemma ties the two matrices, and the adapter changes them apart."""
    lora = {"r": 2, "target_modules": ["lm_head", "q_proj"], "init_lora_weights": False}
    engine = EmbeddedEngine(saved(name), dtype="float32", device="cpu")
    with MegatronWorker(config(saved(name), lora=lora)) as worker:
        worker.update_weights(engine)
        assert_agrees(engine, worker)
        worker.save_hf(tmp_path)
        logprobs = worker.compute_logps(SAMPLES)
    reference.assert_logprobs_close(logprobs, reference.logprobs(recent.load(name, tmp_path), SAMPLES))


@pytest.mark.parametrize("name", [pytest.param(name, marks=large) for name in ("gemma3", "qwen3_5")])
def test_a_critic_starts_from_a_multimodal_reward_model(saved, tmp_path, name):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(saved(name), num_labels=1).eval()
    model.save_pretrained(tmp_path)
    sample = SAMPLES[0].replace(loss_mask=None)
    with MegatronWorker(config(tmp_path, model={"head": "value"})) as critic:
        [values] = critic.compute_values([sample])
    hidden = model.model(torch.cat([sample.prompt, sample.response])[None]).last_hidden_state
    torch.testing.assert_close(values, model.score(hidden)[0, len(sample.prompt) - 1 : -1, 0].detach())


@pytest.mark.slow
def test_transformers_loads_a_multimodal_critic(saved, tmp_path):
    sample = SAMPLES[0].replace(loss_mask=None, returns=torch.ones(len(SAMPLES[0].response)))
    with MegatronWorker(config(saved("qwen3_5"), model={"head": "value"}, optimizer={"lr": 0.01})) as critic:
        critic.train_step([sample], ValueLoss(clip=None))
        [values] = critic.compute_values([sample])
        critic.save_hf(tmp_path)
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path).eval()
    scores = model(torch.cat([sample.prompt, sample.response])[None]).logits
    torch.testing.assert_close(values, scores[0, len(sample.prompt) - 1 : -1, 0].detach())


@pytest.mark.slow
def test_a_language_model_that_transformers_took_out_of_a_multimodal_one_loads(saved, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved("qwen3_5")).eval()
    model.save_pretrained(tmp_path)
    with MegatronWorker(config(tmp_path)) as worker:
        reference.assert_logprobs_close(worker.compute_logps(SAMPLES), reference.logprobs(model, SAMPLES))
