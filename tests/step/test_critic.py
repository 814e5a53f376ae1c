import pytest
import torch
import transformers

from megatron_rl import InputError, MegatronWorker
from megatron_rl.losses import GRPOLoss, ValueLoss
from tests.support import forms, reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, step_gradient, weights

SAMPLES = [s.replace(returns=s.old_logprobs + 4, old_values=s.rollout_logprobs + 4) for s in make_samples()]
CRITIC = {"head": "value"}
SEQUENCES, TOKENS = transformers.AutoModelForSequenceClassification, transformers.AutoModelForTokenClassification
WITH_BIAS = forms.with_tensors(lambda tensors: tensors | {"score.bias": torch.ones(1)})


def values_of(model, sample):
    return model(torch.cat([sample.prompt, sample.response])[None]).logits[0, len(sample.prompt) - 1 : -1, 0]


def assert_values_close(actual, path):
    model = reference.load(path).requires_grad_(False)
    wanted = [values_of(model, sample) * reference.mask_of(sample) for sample in SAMPLES]
    reference.assert_close({"values": torch.cat(actual)}, {"values": torch.cat(wanted)})


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("llama", {}),
        ("qwen3", {"tp": 2}),
        ("qwen3", {"tp": 2, "sequence_parallel": False}),
        ("qwen3-tied", {"pp": 2, "vpp": 2}),
        ("qwen3", {"cp": 2}),
        ("moe", {"dp": 2, "ep": 2}),
        ("moe-tied", {"tp": 2, "pp": 2, "cp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_values_and_gradients_match_transformers(tiny, name, parallel):
    path = tiny(name, critic=True)
    options = config(path, model=CRITIC, parallel=parallel, packing={"max_tokens": 24})

    def run():
        with MegatronWorker(options) as worker:
            return worker.compute_values(SAMPLES), *step_gradient(
                worker, lambda: worker.train_step(SAMPLES, ValueLoss())
            )

    def token_loss(model, sample):
        value = values_of(model, sample)
        clipped = sample.old_values + (value - sample.old_values).clamp(-0.2, 0.2)
        return torch.maximum((value - sample.returns) ** 2, (clipped - sample.returns) ** 2) / 2

    values, metrics, gradient = on_ranks(options.parallel.world_size, run)[0]
    loss, wanted = reference.gradient_of(
        path, lambda m: reference.reduce([token_loss(m, s) for s in SAMPLES], SAMPLES, "token_mean")
    )
    assert_values_close(values, path)
    reference.assert_close(gradient, wanted)
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss, reference.norm(wanted)), rel=1e-5)
    assert 0 < metrics["clip_fraction"] < 1


@pytest.mark.parametrize("name", ["qwen3", "llama3-tied"])
def test_a_critic_starts_from_a_language_model_learns_and_saves(tiny, tmp_path, name):
    with MegatronWorker(config(tiny(name), model=CRITIC, optimizer={"lr": 3e-3})) as worker:
        assert not torch.cat(worker.compute_values(SAMPLES)).any()
        assert "lm_head.weight" not in weights(worker)
        losses = [worker.train_step(SAMPLES, ValueLoss(clip=None))["loss"] for _ in range(20)]
        worker.save_hf(tmp_path)
        assert_values_close(worker.compute_values(SAMPLES), tmp_path)
    assert losses[-1] < losses[0] / 2


def reward_model(source, folder, kind, *changes, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        settings = transformers.AutoConfig.from_pretrained(source)
        settings.update({"num_labels": 1} | options)
        kind.from_pretrained(source, config=settings).save_pretrained(folder / "plain")
    return forms.rewritten(folder / "plain", folder / "reward", *changes)


@pytest.mark.parametrize(
    ("name", "kind", "changes", "options"),
    [
        ("qwen3-tied", SEQUENCES, [], {}),
        ("mixtral", SEQUENCES, [forms.pickled], {}),
        ("llama", SEQUENCES, [WITH_BIAS], {}),  # transformers leaves this bias out
        ("llama", SEQUENCES, [forms.with_config(architectures=["RewardModel"])], {}),
        ("llama", TOKENS, [WITH_BIAS], {}),
        ("qwen2", TOKENS, [], {"token_classification_bias": False}),
    ],
)
def test_a_critic_starts_from_a_reward_model_and_its_export_loads_again(tiny, tmp_path, name, kind, changes, options):
    path = reward_model(tiny(name), tmp_path, kind, *changes, **options)
    model, sample = kind.from_pretrained(path).requires_grad_(False), SAMPLES[0].replace(loss_mask=None)
    texts = [torch.cat([sample.prompt, sample.response[:end]])[None] for end in range(len(sample.response))]
    scores = torch.stack([model(text).logits.flatten()[-1] for text in texts])
    with MegatronWorker(config(path, model=CRITIC, optimizer={"lr": 0.01})) as worker:
        reference.assert_close({"values": worker.compute_values([sample])[0]}, {"values": scores})
        worker.train_step(SAMPLES, ValueLoss())
        worker.save_hf(tmp_path / "saved")
        trained = worker.compute_values(SAMPLES)
    assert_values_close(trained, tmp_path / "saved")
    with MegatronWorker(config(tmp_path / "saved", model=CRITIC)) as worker:
        torch.testing.assert_close(worker.compute_values(SAMPLES), trained, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "labels", "message"),
    [
        ([], 2, "scores 2 labels"),
        ([forms.with_tensors(lambda found: dict(sorted(found.items())[:-1]))], 1, "lacks.*score"),
    ],
)
def test_a_classifier_without_exactly_one_score_is_refused(tiny, tmp_path, changes, labels, message):
    path = reward_model(tiny("llama"), tmp_path, SEQUENCES, *changes, num_labels=labels)
    with pytest.raises(InputError, match=message):
        MegatronWorker(config(path, model=CRITIC))


def test_a_critics_export_has_one_label_whatever_the_language_models_config_said(tiny, tmp_path):
    path = forms.rewritten(tiny("llama"), tmp_path / "source", forms.with_config(num_labels=2))
    with MegatronWorker(config(path, model=CRITIC)) as worker:
        worker.save_hf(tmp_path / "saved")
    assert reference.load(tmp_path / "saved").score.out_features == 1


def test_a_critic_and_a_policy_refuse_each_others_work(tiny):
    with MegatronWorker(config(tiny("llama"), model=CRITIC)) as critic, MegatronWorker(config(tiny("llama"))) as policy:
        for call in (critic.compute_logps, critic.compute_ref_logps, lambda s: critic.train_step(s, GRPOLoss())):
            with pytest.raises(InputError, match=r"needs model\.head='lm'"):
                call(SAMPLES)
        for call in (policy.compute_values, lambda s: policy.train_step(s, ValueLoss())):
            with pytest.raises(InputError, match=r"needs model\.head='value'"):
                call(SAMPLES)
    with pytest.raises(InputError, match="ForTokenClassification"):
        MegatronWorker(config(tiny("llama", critic=True)))
