"""LoRA on the embedding and the output layer, against peft on transformers."""

import functools

import pytest
import torch
from peft import PeftModel

from megatron_rl import InputError, MegatronWorker
from megatron_rl.losses import GKDLoss, GRPOLoss
from tests.support import reference
from tests.support.adapters import factors, peft_gradient, random_adapter, saved_by_peft
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import PROBE_LR, config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SAMPLES = make_samples()
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
MIXED = {"target_modules": ["embed_tokens", "q_proj", "lm_head"], "rank_pattern": {"lm_head": 5}}
OVERLAP = {"name": "sgd", "lr": PROBE_LR, "clip_grad": 0, "overlap": True, "bucket_size": 50}

CASES = {
    "single": ("llama", MIXED, {}),
    "tp2": ("qwen2", MIXED, {"parallel": {"tp": 2, "sequence_parallel": False}}),
    "tp2-sp-cp2-multipliers": ("granite", MIXED, {"parallel": {"tp": 2, "cp": 2}, "model": {"recompute": "full"}}),
    "pp2-vpp2-dp2-overlap": ("qwen3-tied", MIXED, {"parallel": {"pp": 2, "vpp": 2, "dp": 2}, "optimizer": OVERLAP}),
    "tp2-sp-tied-head": ("qwen3-tied", {"target_modules": ["lm_head"]}, {"parallel": {"tp": 2}}),
    "pp2-tied-embedding": ("qwen3-tied", {"target_modules": ["embed_tokens"]}, {"parallel": {"pp": 2}}),
    "head-as-parameter": ("llama", {"target_modules": [], "target_parameters": ["lm_head.weight"]}, {}),
}


def gradient(worker, loss):
    before = factors(worker)
    norm = worker.train_step(SAMPLES, loss)["grad_norm"]
    return {key: (before[key] - after) / PROBE_LR for key, after in factors(worker).items()}, norm


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_exports_match_peft(tiny, tmp_path, case):
    name, lora, sections = CASES[case]
    path = tiny(name, pad_token_id=int(SAMPLES[0].prompt[0]))
    model, start = random_adapter(path, tmp_path / "start", lora)
    options = config(path, lora=tmp_path / "start", packing={"max_tokens": 28, "head_chunk_logits": 100}, **sections)

    def run():
        with MegatronWorker(options) as worker:
            worker.save_hf(tmp_path / "merged")
            return factors(worker), worker.compute_logps(SAMPLES), *gradient(worker, GRPOLoss())

    held, logprobs, found, norm = on_ranks(options.parallel.world_size, run)[0]
    torch.testing.assert_close(held, start, rtol=0, atol=0)
    saved = PeftModel.from_pretrained(reference.load(path), tmp_path / "merged" / "adapter")
    for theirs in (model, saved, reference.load(tmp_path / "merged")):
        reference.assert_logprobs_close(logprobs, reference.logprobs(theirs, SAMPLES))
    wanted = peft_gradient(model, SAMPLES)
    reference.assert_close(found, wanted)
    assert norm == pytest.approx(reference.norm(wanted), rel=1e-5)


@pytest.mark.parametrize(("teacher", "top_k"), [("base", None), ("base", 5), ("other", None)])
def test_a_teacher_has_none_of_the_adapter(tiny, tmp_path, teacher, top_k):
    path = tiny("qwen3-tied")
    teacher_path = path if teacher == "base" else tiny("llama")
    model, _ = random_adapter(path, tmp_path, ENDS)
    teacher_model, losses = reference.load(teacher_path), []
    for sample in SAMPLES:
        ours, theirs = reference.distribution(model, sample), reference.distribution(teacher_model, sample).detach()
        if top_k:
            order = theirs.argsort(1, descending=True)
            ours, theirs = (
                torch.cat([one[:, :top_k], one[:, top_k:].logsumexp(1, keepdim=True)], 1)
                for one in (ours.gather(1, order), theirs.gather(1, order))
            )
        losses.append((theirs.exp() * (theirs - ours)).sum(1))
    reference.reduce(losses, SAMPLES, "token_mean").backward()
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.data = parameter.grad
    options = config(path, lora=tmp_path, parallel={"tp": 2})

    def run():
        with MegatronWorker(options) as worker:
            worker.init_teacher_model(teacher_path)
            return worker.compute_teacher_logps(SAMPLES), gradient(worker, GKDLoss(beta=0, top_k=top_k))[0]

    logprobs, found = on_ranks(2, run)[0]
    reference.assert_logprobs_close(logprobs, reference.logprobs(teacher_model, SAMPLES))
    reference.assert_close(found, saved_by_peft(model))


def test_the_own_weights_as_teacher_have_the_adapter(tiny, tmp_path):
    model, _ = random_adapter(tiny("llama"), tmp_path, ENDS)
    with MegatronWorker(config(tiny("llama"), lora=tmp_path)) as worker:
        worker.init_teacher_model()
        [top] = worker.compute_teacher_topk(SAMPLES[:1], 3)
        assert worker.forward_backward(SAMPLES, GKDLoss())["loss"] == pytest.approx(0, abs=1e-6)
    wanted, trained = reference.distribution(model, SAMPLES[0]).topk(3), SAMPLES[0].trained
    torch.testing.assert_close(top.logprobs[trained], wanted.values[trained])


def test_a_new_adapter_starts_as_the_base_and_resumes_in_another_layout(tiny, tmp_path):
    path = tiny("qwen3-tied")
    options = functools.partial(
        config, path, lora={"r": 2, **ENDS}, optimizer={"name": "sgd", "lr": 0.01, "momentum": 0.9}
    )
    base, loss = reference.logprobs(reference.load(path), SAMPLES), GRPOLoss(kl_coef=0.1)

    def train():
        with MegatronWorker(options(parallel={"tp": 2, "pp": 2})) as worker:
            reference.assert_logprobs_close(worker.compute_logps(SAMPLES), base)
            worker.train_step(SAMPLES, loss)
            reference.assert_logprobs_close(worker.compute_ref_logps(SAMPLES), base)
            worker.reset_reference()
            then = worker.compute_logps(SAMPLES)
            worker.train_step(SAMPLES, loss)
            worker.save_checkpoint(tmp_path)
            worker.train_step(SAMPLES, loss)
            return then, factors(worker)

    then, trained = on_ranks(4, train)[0]
    assert not torch.allclose(torch.cat(then), torch.cat(base))
    with MegatronWorker(options()) as worker:
        worker.load_checkpoint(tmp_path)
        worker.train_step(SAMPLES, loss)
        reference.assert_logprobs_close(worker.compute_ref_logps(SAMPLES), then)
        reference.assert_close(factors(worker), trained)


def test_factors_that_the_two_ends_would_share_are_refused(tiny, tmp_path):
    lora = ENDS | {"ensure_weight_tying": True}
    random_adapter(tiny("qwen3-tied"), tmp_path, lora)
    for given in (lora, tmp_path):
        with pytest.raises(InputError, match="ensure_weight_tying=True is not supported"):
            MegatronWorker(config(tiny("qwen3-tied"), lora=given))
