"""Every objective's whole gradient against its formula in plain torch on transformers, in each kind of layout."""

import functools

import pytest
import torch
import torch.nn.functional as F

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl import losses as L
from tests.support import reference
from tests.support.formulas import jsd
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, step_gradient

STUDENT, TEACHER = "qwen3-tied", "llama"


@functools.cache
def pairs(path):
    """Pairs for DPO, with log-probs near enough to the policy's that every bound is met on both sides."""
    model, generator, samples = reference.load(path), torch.Generator().manual_seed(0), []
    firsts = [sample for sample in make_samples() if sample.trained.any()][:6]
    for group, first in enumerate(firsts):
        second = Sample(prompt=first.prompt, response=torch.randint(37, (group + 2,), generator=generator))
        for chosen, sample in enumerate((first, second)):
            [own] = reference.logprobs(model, [sample])
            old, roll, ref = own + 0.4 * torch.randn(3, len(own), generator=generator)
            advantage = 0.0 if len(samples) == 2 else torch.randn((), generator=generator)
            fields = {"old_logprobs": old, "rollout_logprobs": roll, "ref_logprobs": ref, "advantages": advantage}
            samples.append(sample.replace(**fields, group=group, extra={"chosen": bool(chosen), "sft_weight": chosen}))
    return samples


class Terms:
    """One sample's trained tokens, in the notation of the docs."""

    def __init__(self, model, teacher, sample):
        keep = reference.mask_of(sample) == 1
        self.S = reference.distribution(model, sample)[keep]
        self.T = reference.distribution(teacher, sample)[keep].detach()
        self.lp = self.S.gather(1, sample.response[keep, None])[:, 0]
        self.old, self.roll, self.ref = (
            x[keep] for x in (sample.old_logprobs, sample.rollout_logprobs, sample.ref_logprobs)
        )
        self.A, self.r, self.chosen = sample.advantages, (self.lp - self.old).exp(), sample.extra["chosen"]


def clipped(r, A, low=0.2, high=0.2):
    return torch.maximum(-r * A, -r.clamp(1 - low, 1 + high) * A)


def token_mean(formula):
    return lambda xs: torch.cat([formula(x) for x in xs]).mean()


def sequence_mean(formula):
    return lambda xs: torch.stack([formula(x).mean() for x in xs]).mean()


def sapo(x):
    tau = 1.0 if x.A > 0 else 1.05
    return -4 / tau * torch.sigmoid(tau * (x.r - 1)) * x.A


def dpo(xs):
    gains = [(x.lp - x.ref).sum() for x in xs]
    return -F.logsigmoid(0.3 * (torch.stack(gains[1::2]) - torch.stack(gains[::2]))).mean()


def gkd(beta, temperature=1, top_k=None):
    return lambda x: jsd((x.S / temperature).log_softmax(1), (x.T / temperature).log_softmax(1), beta, top_k)


def within(weight, low, high):
    return weight * ((low <= weight) & (weight <= high))


def corrected(**options):
    return L.GRPOLoss(corrections=(L.ImportanceSampling(**options),))


OBJECTIVES = {
    "dapo": (L.GRPOLoss(clip_high=0.28), token_mean(lambda x: clipped(x.r, x.A, high=0.28))),
    "dr-grpo": (L.GRPOLoss(reduction="sequence_sum"), sequence_mean(lambda x: clipped(x.r, x.A).sum())),
    "gspo": (L.GSPOLoss(), sequence_mean(lambda x: clipped((x.lp - x.old).mean().exp(), x.A, 3e-4, 4e-4))),
    "cispo": (L.CISPOLoss(), token_mean(lambda x: -x.r.detach().clamp(max=5) * x.A * x.lp)),
    "cispo-tight": (
        L.CISPOLoss(clip_low=0.1, clip_high=0.2),
        token_mean(lambda x: -x.r.detach().clamp(0.9, 1.2) * x.A * x.lp),
    ),
    "sapo": (L.SAPOLoss(), sequence_mean(sapo)),
    "opmd": (L.OPMDLoss(), token_mean(lambda x: -x.A * x.lp / 2)),
    "tis-token": (corrected(high=1.0), token_mean(lambda x: (x.old - x.roll).exp().clamp(max=1.0) * clipped(x.r, x.A))),
    "tis-sequence": (
        corrected(level="sequence", low=0.5),
        token_mean(lambda x: (x.old - x.roll).sum().exp().clamp(0.5, 2) * clipped(x.r, x.A)),
    ),
    "mis-geometric": (
        corrected(level="geometric", mode="mask", low=0.8, high=1.25),
        token_mean(lambda x: within((x.old - x.roll).mean().exp(), 0.8, 1.25) * clipped(x.r, x.A)),
    ),
    "sapo-mis-opsm-kl": (
        L.SAPOLoss(
            kl_coef=0.5, kl_estimator="k2", corrections=(L.ImportanceSampling(mode="mask", low=0.5), L.OPSM(delta=0))
        ),
        sequence_mean(
            lambda x: (
                sapo(x) * within((x.old - x.roll).exp(), 0.5, 2) * ~((x.A < 0) & ((x.roll - x.lp).mean() > 0))
                + 0.25 * (x.ref - x.lp) ** 2
            )
        ),
    ),
    "sft": (L.SFTLoss(), token_mean(lambda x: -x.lp)),
    "dpo": (L.DPOLoss(beta=0.3), dpo),
    "gkd": (L.GKDLoss(), token_mean(gkd(0.5))),
    "gkd-forward": (L.GKDLoss(beta=0, temperature=2), token_mean(gkd(0, 2))),
    "gkd-reverse": (L.GKDLoss(beta=1, reduction="sequence_mean"), sequence_mean(gkd(1))),
    "gkd-sft": (L.GKDLoss(beta=0.1, sft_coef=0.2), token_mean(lambda x: gkd(0.1)(x) - 0.2 * x.chosen * x.lp)),
    "gkd-top-k": (L.GKDLoss(beta=0.9, top_k=5, temperature=0.7), token_mean(gkd(0.9, 0.7, 5))),
    "gkd-top-k-over-a-shard": (L.GKDLoss(beta=1, top_k=30), token_mean(gkd(1, top_k=30))),
    "gkd-top-k-over-all": (L.GKDLoss(top_k=99), token_mean(gkd(0.5))),
    "grpo+gkd": (L.GRPOLoss() + 2 * L.GKDLoss(), token_mean(lambda x: clipped(x.r, x.A) + 2 * gkd(0.5)(x))),
    "dpo+sft": (
        0.5 * (L.DPOLoss(beta=0.3) + L.SFTLoss() * 0.2),
        lambda xs: 0.5 * dpo(xs) + 0.1 * token_mean(lambda x: -x.lp)(xs),
    ),
}


@functools.cache
def expected(name, student, teacher):
    teacher = reference.load(teacher)
    return reference.gradient_of(
        student, lambda model: OBJECTIVES[name][1]([Terms(model, teacher, s) for s in pairs(student)])
    )


@pytest.mark.parametrize("axis", [None, "tp", "pp", "cp", "dp"])
def test_gradients_match_the_formulas(tiny, axis):
    student, teacher, parallel = tiny(STUDENT), tiny(TEACHER, hidden_size=24), {axis: 2} if axis else {}
    options = config(
        student, parallel=parallel, packing={"max_tokens": 24 // parallel.get("cp", 1), "head_chunk_logits": 150}
    )
    samples, losses = pairs(student), {name: loss for name, (loss, _) in OBJECTIVES.items()}

    def train(loss):
        with MegatronWorker(options) as worker:
            if "teacher" in loss.requires:
                worker.init_teacher_model(teacher)
            return step_gradient(worker, lambda: worker.train_step(samples, loss))

    results = on_ranks(options.parallel.world_size, lambda: {name: train(loss) for name, loss in losses.items()})[0]
    for name, (metrics, gradient) in results.items():
        value, wanted = expected(name, student, teacher)
        assert metrics["loss"] == pytest.approx(value, rel=1e-5), name
        reference.assert_close(
            {f"{name}: {k}": v for k, v in gradient.items()}, {f"{name}: {k}": v for k, v in wanted.items()}
        )
    for name, (metrics, _) in results.items():
        for key in {"clip_fraction", "is_outside_fraction", "opsm_fraction"} & set(metrics):
            assert 0 < metrics[key] < 1 or name == "cispo", f"{name} never meets the bound behind {key}"
    assert {"grpo/ratio", "gkd/divergence"} <= set(results["grpo+gkd"][0])


def test_a_dpo_pair_shares_its_prompt_and_starts_at_log_2(tiny):
    samples = [Sample(prompt=[1] * 9, response=[n, 2], group="g", extra={"chosen": n == 3}) for n in (3, 4)]
    with MegatronWorker(config(tiny(STUDENT))) as worker:
        metrics = worker.train_step(samples, L.DPOLoss())
    assert (metrics["tokens/computed"], metrics["loss"]) == (11, pytest.approx(0.693147))


def test_what_a_loss_cannot_use_is_refused_with_its_name_and_the_sample(tiny):
    first, second, *rest = pairs(tiny(STUDENT))
    cases = [
        (L.DPOLoss(), [*rest, first], r"DPOLoss: group 0 \(samples\[10\]\) is not a pair"),
        (L.DPOLoss(), [first, first], "is not a pair"),
        (L.DPOLoss() + L.SFTLoss(), [first, second, second], r"samples\[0, 1, 2\]\) is not a pair"),
        (L.DPOLoss(), [first, second.replace(prompt=[0])], "two different prompts"),
        (L.DPOLoss(), [first, second.replace(loss_mask=[0, 0])], "no trained token"),
        (L.DPOLoss(), [first, second.replace(extra={})], r"samples\[1\].extra\['chosen'\] is missing, and DPOLoss"),
        (
            corrected(),
            [first.replace(rollout_logprobs=None)],
            r"samples\[0\].rollout_logprobs is missing, and GRPOLoss",
        ),
        (L.ValueLoss(), [first], r"samples\[0\].returns is missing, and ValueLoss"),
        (L.GKDLoss(), [first], "Call init_teacher_model"),
    ]
    with MegatronWorker(config(tiny(STUDENT))) as worker:
        for loss, samples, message in cases:
            with pytest.raises(InputError, match=message):
                worker.train_step(samples, loss)
        worker.forward_backward([first, second], L.DPOLoss() + L.SFTLoss())
        with pytest.raises(InputError, match="whole step in one call"):
            worker.forward_backward(rest, L.DPOLoss() + L.SFTLoss())


def test_only_a_loss_with_a_ratio_refuses_stale_samples(tiny):
    stale = [sample.replace(old_logprobs=None, weight_version=99) for sample in pairs(tiny(STUDENT))]
    with MegatronWorker(config(tiny(STUDENT), optimizer={"lr": 1e-3})) as worker:
        for loss in (L.OPMDLoss(), L.SFTLoss(), L.DPOLoss()):
            assert worker.train_step(stale, loss)["grad_norm"] > 0
        for loss in (L.SFTLoss() + L.CISPOLoss(), L.OPMDLoss(corrections=(L.ImportanceSampling(),))):
            with pytest.raises(InputError, match="weight_version 99"):
                worker.train_step(stale, loss)


def test_an_override_without_the_dataclass_decorator_is_refused(tiny):
    class Dapo(L.GRPOLoss):
        clip_high: float = 0.28

    with MegatronWorker(config(tiny(STUDENT))) as worker, pytest.raises(InputError, match=r"Dapo sets \['clip_high'\]"):
        worker.train_step(make_samples(), Dapo())
