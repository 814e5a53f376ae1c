"""What only Gemma has: capped logits, a rounded factor on the embeddings, and experts beside a dense MLP."""

import json
import shutil

import pytest
import torch
import transformers

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges import read_family
from megatron_rl.losses import GKDLoss, GRPOLoss
from megatron_rl.plan.parameters import Parameters
from tests.support import recent, reference
from tests.support.formulas import jsd
from tests.support.ranks import on_ranks
from tests.support.recent.gemma import gemma3, gemma4
from tests.support.workers import config, step_gradient, train_once

SAMPLES = [sample.replace(loss_mask=None) for sample in recent.tree_samples()[3:7]]
SLOW = [pytest.mark.slow, pytest.mark.large]


def assert_close(found, wanted):
    error, tensor = recent.worst_error(found, wanted)
    print(f"{error:.1e} in {tensor}")
    assert error <= reference.TOLERANCE, tensor


def test_the_policy_the_reference_and_a_teacher_cap_their_logits_before_the_temperature(saved):
    with MegatronWorker(config(saved("gemma3-text"), temperature=0.7)) as worker:
        worker.init_teacher_model(saved("gemma4-text"))
        own, taught = (
            reference.logprobs(recent.load(name, saved(name)), SAMPLES, 0.7) for name in ("gemma3-text", "gemma4-text")
        )
        reference.assert_logprobs_close(worker.compute_logps(SAMPLES), own)
        reference.assert_logprobs_close(worker.compute_ref_logps(SAMPLES), own)
        reference.assert_logprobs_close(worker.compute_teacher_logps(SAMPLES), taught)


@pytest.mark.parametrize(
    ("student", "teacher", "carried", "top_k"),
    [
        ("gemma3", "gemma4-text", "teacher_hidden", None),
        pytest.param("gemma4-text", "gemma3", None, None, marks=SLOW),
        pytest.param("gemma3-text", "gemma4-text", None, 5, marks=SLOW),
        pytest.param("gemma3-text", "gemma4-text", "teacher_topk", 5, marks=SLOW),
    ],
)
def test_distillation_gives_each_model_its_own_cap(saved, student, teacher, carried, top_k):
    """Only `gemma3` has no cap."""
    path, theirs, loss = saved(student), saved(teacher), GKDLoss(beta=0.3, temperature=1.5, top_k=top_k)

    def run():
        with MegatronWorker(config(path, parallel={"tp": 2})) as worker:
            worker.init_teacher_model(theirs)
            samples = SAMPLES
            if carried == "teacher_hidden":
                values = worker.compute_teacher_hidden(SAMPLES)
            elif carried == "teacher_topk":
                values = worker.compute_teacher_topk(SAMPLES, top_k, temperature=loss.temperature)
            if carried:
                samples = [sample.replace(**{carried: one}) for sample, one in zip(SAMPLES, values, strict=True)]
                worker.init_teacher_model(theirs, head_only=True)
            return step_gradient(worker, lambda: worker.train_step(samples, loss))[1]

    model = recent.load(teacher, theirs, torch.float64).requires_grad_(False)

    def token_loss(logprobs, sample):
        taught = reference.distribution(model, sample, loss.temperature)
        return jsd((logprobs / loss.temperature).log_softmax(1), taught, loss.beta, top_k)

    assert_close(on_ranks(2, run)[0], recent.gradient(student, path, SAMPLES, torch.float64, token_loss))


def test_the_first_layer_gets_transformers_own_bits_in_bf16(saved):
    """The square root of the width is not a bf16 number, and transformers rounds it before it multiplies."""
    path, sample, seen = saved("gemma3-text"), SAMPLES[0], []
    with MegatronWorker(config(path, model={"dtype": "bfloat16"})) as worker:
        [chunk] = worker._training.models.policy.modules()
        chunk.decoder.layers[0].input_layernorm.register_forward_pre_hook(lambda _, args: seen.append(args[0][:, 0]))
        worker.compute_logps([sample])
    tokens = torch.cat([sample.prompt, sample.response[:-1]])
    assert torch.equal(seen[0], recent.load("gemma3-text", path, torch.bfloat16).get_input_embeddings()(tokens))


@pytest.mark.parametrize(
    ("parallel", "moe"),
    [
        ({}, {}),
        pytest.param({"tp": 2, "ep": 2}, {"dispatcher": "allgather", "experts": "sequential"}, marks=SLOW),
    ],
    ids=["single", "tp2-ep2"],
)
def test_the_balance_loss_reads_the_routers_scores_without_the_experts_scales(saved, parallel, moe):
    path, terms = saved("gemma4-moe"), []

    def note(module, _, output):
        if type(module).__name__ == "Gemma4TextRouter":
            scores, chosen = output[0][:-1], output[2][:-1]
            shares = chosen.flatten().bincount(minlength=scores.shape[1]) * scores.shape[1] / chosen.numel()
            terms.append((shares * scores.mean(0)).sum())

    def token_loss(logprobs, sample):
        balance, terms[:] = sum(terms), []
        return reference.clipped_surrogate(logprobs, sample) + 0.5 * balance

    with torch.nn.modules.module.register_module_forward_hook(note):
        wanted = recent.gradient("gemma4-moe", path, SAMPLES, torch.float64, token_loss)
    options = config(path, parallel=parallel, moe={"aux_loss_coef": 0.5, **moe})

    def run():
        return train_once(options, SAMPLES, GRPOLoss())[1]

    assert_close(on_ranks(2, run)[0] if parallel else run(), wanted)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}, r"layers\[1\].window=None"),
        ({"final_logit_softcapping": None}, "family.logit_cap=2.0"),
        ({"rope_parameters": gemma3(rope_scaling=None).rope_parameters}, "rope_parameters.full_attention="),
    ],
    ids=["window", "cap", "rope"],
)
def test_a_run_does_not_resume_under_other_settings(saved, tmp_path, change, named):
    file = shutil.copytree(saved("gemma3-text"), tmp_path / "model") / "config.json"
    with MegatronWorker(config(file.parent)) as worker:
        worker.save_checkpoint(tmp_path / "saved")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with MegatronWorker(config(file.parent)) as worker, pytest.raises(InputError, match=f"trained with {named}"):
        worker.load_checkpoint(tmp_path / "saved")


def _capped_with_tower(**change):
    return transformers.Gemma3Config(text_config=gemma3(**change))


@pytest.mark.parametrize(
    ("build", "option", "value"),
    [
        (gemma3, "attn_logit_softcapping", 50.0),
        (gemma3, "use_bidirectional_attention", True),
        (gemma3, "hidden_activation", "gelu"),
        (gemma3, "attention_bias", True),
        (_capped_with_tower, "final_logit_softcapping", 30.0),
        (gemma4, "use_bidirectional_attention", "all"),
        (gemma4, "num_kv_shared_layers", 2),
        (gemma4, "hidden_size_per_layer_input", 8),
        (gemma4, "per_layer_config", {1: {"intermediate_size": 8}, 3: {"intermediate_size": 8}}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, build, option, value):
    build(**{option: value}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"{option}=.* is not supported .*backend: fsdp"):
        read_family(str(tmp_path))


_WIDE = {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16}
_GEMMA4 = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "global_head_dim": 512}
_A4B = {
    **{"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8},
    **{"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
}


@pytest.mark.parametrize(
    ("model_type", "text", "billions"),
    [
        ("gemma3", {**_WIDE, "num_hidden_layers": 62, "head_dim": 128}, (27.0, 27.0)),
        ("gemma4", {**_WIDE, **_GEMMA4, "num_hidden_layers": 60, "num_global_key_value_heads": 4}, (30.7, 30.7)),
        ("gemma4", {**_A4B, **_GEMMA4, "num_hidden_layers": 30, "num_global_key_value_heads": 2}, (25.2, 3.8)),
    ],
    ids=["gemma-3-27b", "gemma-4-31B", "gemma-4-26B-A4B"],
)
def test_the_language_models_have_their_published_sizes(tmp_path, model_type, text, billions):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text}))
    counted = Parameters(family := read_family(str(tmp_path)))
    assert (counted.total / 1e9, counted.active / 1e9) == pytest.approx(billions, abs=0.05)
    vocabulary = family.hf.vocab_size * family.hf.hidden_size
    assert family.active_parameters + vocabulary == pytest.approx(counted.active, rel=0.005)
