"""A loss that sees the whole step has the gradient of its true objective, however the step is cut."""

import math
import threading

import pytest
import torch

from megatron_rl import InputError, LossError, MegatronWorker, Sample
from megatron_rl.losses import GRPOLoss, SFTLoss
from tests.support import reference
from tests.support.documented import documented
from tests.support.losses import loss_from
from tests.support.models import VOCAB, make_samples
from tests.support.ranks import on_ranks
from tests.support.routes import with_random_routes
from tests.support.workers import config, step_gradient, train_once

SAMPLES = make_samples()
LISTWISE = documented("ListwiseLoss")(beta=0.3)


def make_groups():
    """Groups of 5, 2 and 3, interleaved. The first is far over 64 tokens."""
    generator = torch.Generator().manual_seed(0)
    return [
        Sample(
            prompt=[group + 1, 7, 9],
            response=torch.randint(VOCAB, (length := 18 + 2 * at,), generator=generator),
            loss_mask=torch.arange(length) % 5 != 3,
            group=f"prompt {group}",
            extra={"reward": math.sin(at) * 2, "text": "not a number"},
        )
        for at, group in enumerate([0, 1, 2, 0, 0, 2, 1, 0, 2, 0])
    ]


GROUPS = make_groups()


def listwise(samples, references):
    def objective(model):
        total = 0
        for group in (groups := {sample.group for sample in samples}):
            members = [(s, ref) for s, ref in zip(samples, references, strict=True) if s.group == group]
            gaps = [(reference.chosen(reference.distribution(model, s), s) - ref) * s.loss_mask for s, ref in members]
            scores = 0.3 * torch.stack([gap.sum() for gap in gaps])
            total -= (torch.tensor([s.extra["reward"] for s, _ in members]).softmax(0) * scores.log_softmax(0)).sum()
        return total / len(groups)

    return objective


@pytest.fixture(scope="module")
def case(tiny):
    """Samples with a reference other than the policy, and the value and gradient of their listwise loss."""
    references = reference.logprobs(reference.load(tiny("qwen3", seed=1)), GROUPS)
    samples = [sample.replace(ref_logprobs=one) for sample, one in zip(GROUPS, references, strict=True)]
    return samples, *reference.gradient_of(tiny("qwen3"), listwise(samples, references), fp64=True)


@pytest.mark.parametrize("max_tokens", [64, 8192])
def test_a_group_loss_has_the_gradient_of_the_listwise_objective(tiny, case, max_tokens):
    samples, value, wanted = case
    metrics, found = train_once(config(tiny("qwen3"), packing={"max_tokens": max_tokens}), samples, LISTWISE)
    reference.assert_close(found, wanted)
    assert metrics["loss"] == pytest.approx(value, rel=1e-5)
    assert "slope" not in samples[0].extra


TWO_RANKS = [{"parallel": {"pp": 2}}, {"parallel": {"cp": 2}}, {"parallel": {"dp": 2}, "backend": "fsdp"}]
FOUR_RANKS = [{"parallel": {"dp": 2, "pp": 2}}, {"parallel": {"dp": 2, "tp": 2}}]


@pytest.mark.parametrize(
    "layouts", [TWO_RANKS, pytest.param(FOUR_RANKS, marks=[pytest.mark.slow, pytest.mark.large])], ids=["two", "four"]
)
def test_groups_may_span_ranks(tiny, case, layouts):
    samples, _, wanted = case
    configs = [config(tiny("qwen3"), packing={"max_tokens": 64}, **sections) for sections in layouts]
    for found in on_ranks(configs[0].parallel.world_size, lambda: [train_once(c, samples, LISTWISE) for c in configs]):
        for _, gradient in found:
            reference.assert_close(gradient, wanted)


def test_local_shares_are_prepared_as_one_step_and_failures_reach_every_rank(tiny):
    path = tiny("qwen3")

    def refuse(self, samples):
        raise InputError(f"all {len(samples)} are refused")

    def run():
        with MegatronWorker(config(path, parallel={"dp": 2}, packing={"max_tokens": 64}), inputs="local") as worker:
            own, lone = (GROUPS[3:], GROUPS) if worker.parallel_info.rank else (GROUPS[:3], [])
            with pytest.raises(LossError, match="ZeroDivisionError"):
                worker.train_step(own, loss_from(None, prepare=lambda *_: 1 / 0))
            with pytest.raises(InputError, match="all 10 are refused"):
                worker.train_step(own, loss_from(None, prepare=lambda *_: None, check=refuse))
            values = [worker.evaluate(share, LISTWISE)["loss"] for share in (own, lone)]
            return values, step_gradient(worker, lambda: worker.train_step(own, LISTWISE))[1]

    references = reference.logprobs(reference.load(path), GROUPS)  # which the worker computes for `prepare`
    value, wanted = reference.gradient_of(path, listwise(GROUPS, references), fp64=True)
    for values, found in on_ranks(2, run):
        assert values == pytest.approx([value] * 2, rel=1e-5)
        reference.assert_close(found, wanted)


def test_each_term_of_a_sum_keeps_its_own_changes_and_may_ask_for_entropies(tiny):
    path, forking = tiny("qwen3"), documented("ForkingTokensLoss")
    with torch.no_grad():
        rows = [reference.distribution(model, s) for model in [reference.load(path)] for s in SAMPLES]
    entropies = {id(sample): -(one.exp() * one).sum(1) for sample, one in zip(SAMPLES, rows, strict=True)}
    ranked = torch.cat([entropies[id(sample)][sample.trained] for sample in SAMPLES]).sort(descending=True).values

    def token_loss(logprobs, sample):
        counts = [math.ceil(share * len(ranked)) for share in (0.2, 0.5)]
        top, half = ((entropies[id(sample)] >= ranked[count - 1]) * len(ranked) / count for count in counts)
        return reference.clipped_surrogate(logprobs, sample) * (top + 2 * half + 3)

    loss = forking(share=0.2) + 2 * forking(share=0.5) + 3 * GRPOLoss()
    found = train_once(config(path, packing={"max_tokens": 24}), SAMPLES, loss)[1]
    reference.assert_close(found, reference.gradient(path, SAMPLES, token_loss)[1])


def test_a_critics_loss_is_prepared_from_its_values(tiny):
    def prepare(self, samples, values):
        return [sample.replace(returns=one + 2) for sample, one in zip(samples, values, strict=True)]

    loss = loss_from(lambda p, b: (p.values - b["returns"]) ** 2, prepare=prepare, head="value", requires=("returns",))
    with MegatronWorker(config(tiny("llama", critic=True), model={"head": "value"})) as worker:
        assert worker.train_step(SAMPLES, loss)["loss"] == pytest.approx(4)
        with pytest.raises(InputError, match="a critic does not have"):
            worker.train_step(SAMPLES, loss_from(None, prepare=lambda *_, entropies: None, head="value"))


@pytest.fixture(scope="module")
def worker(tiny):
    with MegatronWorker(config(tiny("moe"), optimizer={"lr": 1e-4})) as worker:
        yield worker


def each(change, **attributes):
    """A loss that reads `weight`, and whose `prepare` changes each sample."""

    def prepare(self, samples, logprobs):
        return list(map(change, samples, logprobs))

    return loss_from(lambda policy, batch: policy.logprobs * batch.extra["weight"], prepare=prepare, **attributes)


def test_prepare_scores_with_the_routes_and_does_not_get_them(worker):
    def change(sample, logprobs):
        assert sample.routed_experts is None
        sample.extra["weight"] = 1 / logprobs  # infinite where it is masked
        return sample

    metrics = worker.train_step(with_random_routes(SAMPLES), each(change, requires=("weight",)))
    assert metrics["loss"] == pytest.approx(1, rel=1e-6)
    assert metrics["routing/mismatch"] > 0


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (loss_from(None, prepare=lambda _, samples, logprobs: samples[1:]), "returned 10 samples"),
        (loss_from(None, prepare=lambda _, samples, logprobs: None), "returned a NoneType"),
        (loss_from(None, prepare=lambda _, samples, logprobs: samples[::-1]), r"samples\[0\] with another"),
        (each(lambda s, _: s.replace(loss_mask=torch.zeros(len(s.response)))), "another loss_mask"),
        (each(lambda s, _: s.replace(advantages=math.nan)), r"\.advantages with a value that is not finite"),
        (each(lambda s, _: s.replace(returns=1.0)), r"\.returns with shape \[\]"),
        (each(lambda s, _: s.replace(extra={"weight": [1.0] * 99})), "with 99 entries"),
        (each(lambda s, _: s.replace(extra={"weight": math.inf})), r"\['weight'\] with a value that is not finite"),
        (each(lambda s, _: s, requires=("weight",)) + SFTLoss(), "without 'weight'"),
        (each(lambda s, _: s.replace(advantages=s.advantages.mul_(2))), "wrote to a tensor"),
        (loss_from(None, prepare=lambda self, *_: setattr(self, "threshold", 0.5)), "set self.threshold"),
        (each(lambda s, _: s.prompt), "not a Sample"),
    ],
)
def test_a_bad_result_is_refused(worker, loss, message):
    version = worker.weight_version
    with pytest.raises(LossError, match=message):
        worker.train_step(SAMPLES, loss)
    assert worker.weight_version == version


def test_a_loss_that_wraps_another_cannot_lose_its_prepare_or_its_rate(worker):
    def wrapper(held, **attributes):
        loss = loss_from(lambda policy, batch: held.forward(policy, batch).values, **attributes)
        loss.held = (held,)
        return loss

    forking, flow = documented("ForkingTokensLoss")(), documented("FlowLoss")()
    with pytest.raises(InputError, match=r"held\[0\] is a ForkingTokensLoss, whose prepare would never run"):
        worker.evaluate(SAMPLES, wrapper(forking))
    with pytest.raises(InputError, match=r"held\[0\] is a FlowLoss, whose parameter_lr would be ignored"):
        worker.evaluate(SAMPLES, wrapper(flow))
    whole = wrapper(forking, prepare=lambda _, samples, logps, entropies: forking.prepare(samples, logps, entropies))
    assert worker.evaluate(SAMPLES, whole)["loss"] == worker.evaluate(SAMPLES, forking)["loss"]


def test_samples_that_cannot_be_gathered_and_a_second_call_are_refused(worker):
    loss = each(lambda sample, _: sample.replace(extra={"weight": 1.0}))
    for change, message in (({"extra": {"lock": threading.Lock()}}, "pickled"), ({"group": object()}, "a copy")):
        with pytest.raises(InputError, match=message):
            worker.evaluate([SAMPLES[0].replace(**change)], loss)
    for first, second in ((loss, loss), (SFTLoss(), loss), (loss, SFTLoss())):
        worker.forward_backward(SAMPLES, first)
        with pytest.raises(InputError, match="must see the whole step"):
            worker.forward_backward(SAMPLES, second)
        assert worker.optimizer_step()["grad_norm"] > 0
