"""Each DP rank passes its own share, and the results are those of transformers on the whole batch."""

import functools
import os
from unittest import mock

import pytest
import torch
from torch.distributed import new_subgroups_by_enumeration

from megatron_rl import InputError, MegatronWorker, Sample, TopK, dispatch_collect
from megatron_rl.losses import DPOLoss, GKDLoss, GRPOLoss
from tests.support import reference
from tests.support.formulas import jsd
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.routes import routed_distribution, with_random_routes
from tests.support.workers import config, step_gradient

SAMPLES = make_samples()[:8]
# Only the second share has teacher prompts, which are long, so the ranks need unlike numbers of micro-batches.
PROMPTED = SAMPLES[:3] + [sample.replace(teacher_prompt=[5 + at] * 12) for at, sample in enumerate(SAMPLES[3:])]
PACKING = {"max_tokens": 24}
LARGE = [pytest.mark.slow, pytest.mark.large]


class Scorer(MegatronWorker):
    @dispatch_collect("samples", "samples")
    def totals(self, samples):
        return [logprobs.sum().item() for logprobs in self.compute_logps(samples)]

    @dispatch_collect("samples", "dp")
    def indices(self, samples):
        return samples.indices


def share(worker, samples, cut=3):
    return [samples[:cut], samples[cut:]][worker.parallel_info.dp_rank]


def gradient(worker, samples, loss):
    """Take a step, and go back to the starting weights."""
    starting = [weight.detach().clone() for weight in worker._training.models.policy.tensors()]
    outcome = step_gradient(worker, lambda: worker.train_step(samples, loss))
    for weight, start in zip(worker._training.models.policy.tensors(), starting, strict=True):
        weight.data.copy_(start)
    return outcome


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("moe", {"parallel": {"dp": 2, "ep": 2}}),
        ("llama", {"parallel": {"dp": 2}, "backend": "fsdp"}),
        ("llama", {"parallel": {"dp": 2, "pp": 2, "vpp": 2}}),
        pytest.param("llama", {"parallel": {"dp": 2, "tp": 2}}, marks=LARGE),
        pytest.param("moe", {"parallel": {"dp": 2, "cp": 2, "ep": 4}}, marks=LARGE),
    ],
    ids=str,
)
def test_unequal_and_empty_shares_give_the_whole_batchs_results(tiny, name, options):
    path, teacher = tiny(name), tiny("llama", seed=1)
    options = config(path, packing=PACKING, **options)
    steps = [(3, "token_mean"), (3, "sequence_mean"), (0, "token_mean"), (8, "sequence_sum")]

    def run():
        with Scorer(options, inputs="local") as worker:
            worker.init_teacher_model(teacher)
            own = share(worker, SAMPLES)
            scores = [worker.compute_logps(own), worker.compute_ref_logps(own)]
            scores.append(worker.compute_teacher_logps(share(worker, PROMPTED)))
            assert worker.totals(own) == [logprobs.sum().item() for logprobs in scores[0]]
            assert worker.indices(own) == [[0, 1, 2], [3, 4, 5, 6, 7]]
            for cut in (0, 3):
                own = share(worker, PROMPTED, cut)
                lengths = [len(sample.response) for sample in own]
                assert [len(hidden) for hidden in worker.compute_teacher_hidden(own)] == lengths
                assert [len(top.ids) for top in worker.compute_teacher_topk(own, 2)] == lengths
            evaluated = worker.evaluate(share(worker, SAMPLES, 0), GRPOLoss())["loss"]
            found = [gradient(worker, share(worker, SAMPLES, cut), GRPOLoss(reduction=how)) for cut, how in steps]
            assert evaluated == pytest.approx(found[0][0]["loss"], rel=1e-5)
            return worker.parallel_info.dp_rank, scores, found, gradient(worker, share(worker, PROMPTED), GKDLoss())

    taught = reference.load(teacher).requires_grad_(False)

    def as_taught(sample):
        return sample if sample.teacher_prompt is None else sample.replace(prompt=sample.teacher_prompt)

    own = reference.logprobs(reference.load(path), SAMPLES)
    scores = [own, own, reference.logprobs(taught, list(map(as_taught, PROMPTED)))]
    wanted = functools.cache(lambda how: reference.gradient(path, SAMPLES, reduction=how))
    _, distilled = reference.gradient(
        path, PROMPTED, lambda logprobs, sample: jsd(logprobs, reference.distribution(taught, as_taught(sample)), 0.5)
    )
    for dp_rank, found_scores, found_steps, (_, found_distilled) in on_ranks(options.parallel.world_size, run):
        for found, whole in zip(found_scores, scores, strict=True):
            reference.assert_logprobs_close(found, [whole[:3], whole[3:]][dp_rank])
        for (metrics, found), (_, how) in zip(found_steps, steps, strict=True):
            assert metrics["loss"] == pytest.approx(wanted(how)[0], rel=1e-5)
            assert metrics["tokens/trained"] == sum(int(sample.trained.sum()) for sample in SAMPLES)
            reference.assert_close(found, wanted(how)[1])
        reference.assert_close(found_distilled, distilled)


def refusals():
    """Each has the two ranks' shares, the loss, and what both ranks must raise."""
    good, grpo = Sample(prompt=[1, 2], response=[3, 4], advantages=1.0), GRPOLoss()
    routed = good.replace(routed_experts=[[[0, 1]] * 4] * 3)
    taught = good.replace(teacher_topk=TopK(ids=[[1], [2]], logprobs=[[-1.0], [-1.0]]))
    chosen, rejected = (good.replace(group="a", extra={"chosen": flag}) for flag in (True, False))
    return [
        ([], [], grpo, "samples is empty on every rank"),
        ([good], None, grpo, "rank 1: samples must be a list of Sample"),
        ([good], [good, good.replace(prompt=[99])], grpo, r"rank 1: samples\[1\].prompt\[0\] is token id 99"),
        ([good], [good.replace(advantages=None)], grpo, r"rank 1: samples\[0\].advantages is missing"),
        ([good], [good, good.replace(weight_version=3)], grpo, r"DP rank 1's samples\[1\] was drawn"),
        ([good], [routed], grpo, "DP rank 1's samples have routed_experts, but DP rank 0's do not"),
        (
            [routed],
            [good.replace(routed_experts=[[[1, 1]] * 4] * 3)],
            grpo,
            r"rank 1: samples\[0\].routed_experts\[0, 0\] is \[1, 1\], which repeats",
        ),
        ([taught], [good], GKDLoss(top_k=1), "DP rank 0's samples have teacher_topk, but DP rank 1's have no teacher"),
        ([chosen], [rejected], DPOLoss(), "DP ranks 0 and 1 both have samples of group 'a'"),
        ([chosen, rejected], [chosen.replace(group="b")], DPOLoss(), "rank 1: DPOLoss: group 'b' .* is not a pair"),
        ([chosen.replace(group=object())], [], DPOLoss(), "rank 0: .* cannot compare their group ids"),
        ([chosen, rejected], [chosen.replace(group=lambda: 0)], DPOLoss(), "rank 1: .* cannot compare their group ids"),
    ]


def test_facts_of_the_whole_call_are_merged_or_refused_on_all_ranks(tiny):
    path, routed = tiny("moe"), with_random_routes(SAMPLES)
    initial = reference.load(path).requires_grad_(False)
    known = reference.logprobs(initial, SAMPLES)
    # The first rank has the reference's log-probs, and the second does not.
    samples = [sample.replace(ref_logprobs=known[at] if at < 3 else None) for at, sample in enumerate(routed)]
    pairs = [s.replace(prompt=[1], group=at // 2, extra={"chosen": at % 2}) for at, s in enumerate(SAMPLES[:1] * 6)]

    def run():
        with MegatronWorker(config(path, parallel={"dp": 2, "ep": 2}, packing=PACKING), inputs="local") as worker:
            for *shares, loss, message in refusals():
                with pytest.raises(InputError, match=message):
                    worker.train_step(shares[worker.parallel_info.dp_rank], loss)
            for cut in (0, 3):
                own = share(worker, routed, cut)
                _, entropies, routes = worker.compute_logps(own, return_entropy=True, return_routes=True)
                assert [len(values) for values in entropies] == [len(sample.response) for sample in own]
                torch.testing.assert_close(routes, [sample.routed_experts for sample in own])
            _, found = gradient(worker, share(worker, samples), GRPOLoss(kl_coef=0.1, kl_estimator="k2"))
            return found, worker.train_step(share(worker, pairs, 2), DPOLoss())["loss"]

    def token_loss(model, sample):
        logprobs = routed_distribution(model, sample)
        gap = reference.chosen(reference.distribution(initial, sample) - logprobs, sample)
        return reference.clipped_surrogate(logprobs, sample) + 0.1 * gap**2 / 2

    _, wanted = reference.gradient_of(
        path, lambda model: reference.reduce([token_loss(model, s) for s in routed], routed, "token_mean")
    )
    for found, dpo in on_ranks(2, run):
        reference.assert_close(found, wanted)
        assert dpo == pytest.approx(torch.tensor(2).log().item())


def test_peers_must_pass_the_same_share_and_all_get_its_results(tiny):
    path = tiny("llama", critic=True)

    def run():
        loopback, os.environ["LOCAL_WORLD_SIZE"] = os.environ.pop("GLOO_SOCKET_IFNAME"), "2"  # as under torchrun

        def on_loopback(*args):
            assert os.getenv("GLOO_SOCKET_IFNAME") == loopback
            return new_subgroups_by_enumeration(*args)

        with MegatronWorker(config(path, model={"head": "value"}, parallel={"pp": 2}), inputs="local") as worker:
            rank = worker.parallel_info.rank
            for own in (SAMPLES[:rank], [SAMPLES[0].replace(advantages=rank)]):
                with pytest.raises(InputError, match=r"Ranks 0 and 1 passed different samples .* belong to DP rank 0"):
                    worker.compute_values(own)
            with mock.patch("torch.distributed.new_subgroups_by_enumeration", side_effect=on_loopback) as made:
                values = worker.compute_values(SAMPLES)
            made.assert_called_once()
            return values

    model = reference.load(path).requires_grad_(False)
    wanted = [
        model(torch.cat([s.prompt, s.response])[None]).logits[0, len(s.prompt) - 1 : -1, 0] * reference.mask_of(s)
        for s in SAMPLES
    ]
    for values in on_ranks(2, run):
        torch.testing.assert_close(values, wanted)
