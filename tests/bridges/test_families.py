"""What the large families' checkpoints hold besides plain weights, and families from elsewhere."""

import itertools
import json
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.bridges.registry import FAMILIES
from megatron_rl.losses import GKDLoss, GRPOLoss
from megatron_rl.rollout import EmbeddedEngine
from tests.support import reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, train_once, weights

SAMPLES = make_samples()
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 5]}  # blocks that divide neither matrices nor shards


@pytest.mark.parametrize("name", ["glm", "deepseek"])
def test_the_expert_bias_stays_fp32_and_frozen_in_a_bf16_run(edited, tiny, name):
    bias = load_file(f"{tiny(name)}/model.safetensors")[BIAS] * 0.01 + 1.001
    options = config(edited(name, {BIAS: bias}), model={"dtype": "bfloat16"}, optimizer={"lr": 0.01})
    with MegatronWorker(options) as worker:
        before = weights(worker)
        worker.train_step(SAMPLES, GRPOLoss(kl_coef=0.1))
        after = weights(worker)
    torch.testing.assert_close(after[BIAS], bias, rtol=0, atol=0)
    assert {key for key in after if torch.equal(before[key], after[key]) and "mlp.gate." in key} == {
        key for key in after if key.endswith("correction_bias")
    }


@pytest.mark.parametrize("name", ["glm", "deepseek"])
def test_multi_token_prediction_layers_survive_training_and_saving(edited, tmp_path, name):
    ahead = {f"model.layers.4.{part}.weight": torch.randn(3, 5) for part in ("eh_proj", "shared_head.head")}
    folder = edited(name, ahead, num_nextn_predict_layers=1, auto_map={"AutoConfig": "theirs.Config"})
    with MegatronWorker(config(folder, optimizer={"lr": 0.01})) as worker:
        worker.train_step(SAMPLES, GRPOLoss())
        worker.save_hf(tmp_path / "saved")
        trained = weights(worker)
    assert not trained.keys() & ahead.keys()
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), trained | ahead, rtol=0, atol=0)
    assert "auto_map" not in json.loads((tmp_path / "saved/config.json").read_text())


@pytest.mark.parametrize("name", ["mixtral", "granite"])
def test_an_option_that_transformers_ignores_for_a_family_is_ignored(edited, name):
    folder = edited(name, norm_topk_prob=False)
    with MegatronWorker(config(folder)) as worker:
        logprobs = worker.compute_logps(SAMPLES)
    reference.assert_logprobs_close(logprobs, reference.logprobs(reference.load(folder), SAMPLES))


@pytest.mark.parametrize(
    "changes",
    [{"mscale": 1.0, "mscale_all_dim": 0.707}, {"mscale_all_dim": 0.707}, {"mscale": 1.0, "mscale_all_dim": 0}, {}],
    ids=["unequal", "alone", "zero", "absent"],
)
def test_deepseek_scales_its_attention_under_yarn_as_transformers_does(edited, changes):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    path = edited("deepseek", rope_parameters=yarn | changes)
    reference.assert_close(train_once(config(path), SAMPLES, GRPOLoss())[1], reference.gradient(path, SAMPLES)[1])


def quantized(path):
    """Return a checkpoint's matrices in block FP8, and the values that those stand for."""
    stored, meant = {}, load_file(f"{path}/model.safetensors")
    for name, matrix in meant.items():
        if "_proj" in name and matrix.ndim == 2:
            scales = torch.empty(-(-matrix.shape[0] // 8), -(-matrix.shape[1] // 5))
            stored[name], stored[f"{name}_scale_inv"] = matrix.to(torch.float8_e4m3fn), scales
            for row, column in torch.ones_like(scales).nonzero().tolist():
                block = slice(8 * row, 8 * row + 8), slice(5 * column, 5 * column + 5)
                scales[row, column] = matrix[block].abs().max() / 448
                stored[name][block] = (matrix[block] / scales[row, column]).to(torch.float8_e4m3fn)
                matrix[block] = stored[name][block].float() * scales[row, column]
    return stored, {name: value if name.endswith("bias") else value.bfloat16() for name, value in meant.items()}


def test_a_block_fp8_checkpoint_loads_and_saves_as_bf16(edited, tiny, tmp_path):
    stored, meant = quantized(tiny("deepseek"))
    folder = edited("deepseek", stored, quantization_config=FP8)
    options = config(folder, model={"dtype": "bfloat16"}, parallel={"tp": 2, "etp": 2})

    def run():
        with MegatronWorker(options) as worker:
            worker.save_hf(tmp_path / "saved")

    on_ranks(2, run)
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), meant, rtol=0, atol=0)
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    routers = {name: one for name, one in load_file(folder / "model.safetensors").items() if ".gate." in name}
    save_file(meant | routers, tmp_path / "saved/model.safetensors")  # transformers would not round them
    engines = (EmbeddedEngine(path, device="cpu") for path in (folder, tmp_path / "saved"))
    ours, theirs = (engine.generate([[3, 5, 8]], max_new_tokens=4)[0][0] for engine in engines)
    assert (ours.tokens, ours.logprobs) == (theirs.tokens, theirs.logprobs)


def test_stacked_fp8_experts_each_keep_their_own_scales(edited, tiny):
    stored, meant = quantized(tiny("moe"))
    for layer, suffix in itertools.product(range(4), ("", "_scale_inv")):
        start = f"model.layers.{layer}.mlp.experts"
        for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            names = [f"{start}.{expert}.{part}_proj.weight{suffix}" for expert in range(4) for part in parts]
            stored[f"{start}.{stack}{suffix}"] = torch.cat([stored[name] for name in names]).unflatten(0, (4, -1))
            stored |= dict.fromkeys(names)
    with MegatronWorker(config(edited("moe", stored, quantization_config=FP8), model={"dtype": "bfloat16"})) as worker:
        torch.testing.assert_close(weights(worker), meant, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scales", "message"), [(None, "is FP8, which needs"), (torch.ones(1, 1), r"has shape \[1, 1\]")]
)
def test_fp8_weights_without_their_scales_are_refused(edited, tiny, scales, message):
    stored = quantized(tiny("glm"))[0] | {"model.layers.2.self_attn.o_proj.weight_scale_inv": scales}
    with pytest.raises(InputError, match=f"o_proj.weight.* {message}"):
        MegatronWorker(config(edited("glm", stored, quantization_config=FP8)))


def test_a_teacher_keeps_its_logit_factor_in_every_form(tiny):
    wanted = reference.logprobs(reference.load(tiny("granite")), SAMPLES)
    with MegatronWorker(config(tiny("granite"))) as student:
        student.init_teacher_model(tiny("granite"))
        reference.assert_logprobs_close(student.compute_teacher_logps(SAMPLES), wanted)
        hidden = student.compute_teacher_hidden(SAMPLES)
        student.init_teacher_model(tiny("granite"), head_only=True)
        taught = [sample.replace(teacher_hidden=states) for sample, states in zip(SAMPLES, hidden, strict=True)]
        assert student.forward_backward(taught, GKDLoss())["loss"] == pytest.approx(0, abs=1e-6)


@mock.patch.dict(FAMILIES)
def test_a_family_can_be_added_in_one_short_file(tiny):
    path = tiny("llama", model_type="seed_oss", head_dim=8, pad_token_id=None)
    with pytest.raises(InputError, match="register_family adds others"):
        MegatronWorker(config(path))
    runpy.run_path(Path(__file__).parents[2] / "examples/custom_family.py")
    reference.assert_close(train_once(config(path), SAMPLES, GRPOLoss())[1], reference.gradient(path, SAMPLES)[1])


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.timeout(1800)
def test_the_real_granite_matches_transformers_at_ep_2():
    path = "ibm-granite/granite-3.1-1b-a400m-instruct"
    encode = transformers.AutoTokenizer.from_pretrained(path).encode
    replies = [" Paris, which lies on the Seine.", " a city of about two million people.", " not Lyon."]
    samples = [Sample(prompt=encode("The capital of France is"), response=encode(reply)) for reply in replies]
    samples.append(Sample(prompt=encode("def add(a, b):"), response=encode("\n    return a + b\n\nprint(add(2, 3))")))
    wanted = reference.logprobs(reference.load(path), samples)

    def run():
        with MegatronWorker(config(path, parallel={"dp": 2, "ep": 2})) as worker:
            return worker.compute_logps(samples)

    # A trained model is nearly sure of some tokens, and a log-prob near 0 has no relative precision.
    logprobs = on_ranks(2, run, deadline=900)[0]
    reference.assert_close({"logprobs": torch.cat(logprobs)}, {"logprobs": torch.cat(wanted)})
