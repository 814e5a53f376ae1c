"""Router replay against a transformers model whose routers are overridden."""

import functools

import pytest
import torch

from megatron_rl import InputError, LossError, MegatronWorker, Sample
from megatron_rl.losses import GKDLoss, GRPOLoss
from megatron_rl.rollout import EmbeddedEngine
from tests.support import reference
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.routes import routed_distribution, with_random_routes
from tests.support.strategies import conversations
from tests.support.workers import config, step_gradient

PLAIN = make_samples()
ROUTED = with_random_routes(PLAIN)


@functools.cache
def expected(path):
    """The policy takes the forced routes, and its reference its own."""
    initial = reference.load(path).requires_grad_(False)

    def token_loss(model, sample):
        logprobs = routed_distribution(model, sample)
        gap = reference.chosen(reference.distribution(initial, sample) - logprobs, sample)
        return reference.clipped_surrogate(logprobs, sample) + 0.1 * gap**2 / 2

    logprobs = [reference.chosen(routed_distribution(initial, s), s) * reference.mask_of(s) for s in ROUTED]
    _, gradient = reference.gradient_of(
        path, lambda m: reference.reduce([token_loss(m, s) for s in ROUTED], ROUTED, "token_mean")
    )
    return logprobs, gradient


LAYOUTS = [
    ("moe", {}),
    ("moe-mixed", {"pp": 2}),
    ("glm", {"pp": 2}),
    ("deepseek-lite", {"tp": 2, "ep": 2}),
    ("moe", {"tp": 2, "cp": 2, "ep": 2}),
    ("moe-mixed", {"pp": 2, "vpp": 2, "dp": 2, "ep": 2}),
    ("moe-tied", {"tp": 2, "pp": 2, "vpp": 2, "cp": 2, "ep": 4}),
]


@pytest.mark.parametrize(("name", "parallel"), LAYOUTS, ids=str)
def test_forced_routes_give_the_gradient_of_overridden_routers_and_natural_ones_are_recorded(tiny, name, parallel):
    path, packing = tiny(name), {"max_tokens": 24 // parallel.get("cp", 1)}

    def train(recompute):
        with MegatronWorker(config(path, parallel=parallel, packing=packing, model={"recompute": recompute})) as worker:
            with pytest.raises(LossError):  # which must leave no routes queued
                worker.train_step(ROUTED[::2], loss_from(lambda policy, batch: 1 / 0))
            scores = worker.compute_logps(ROUTED), worker.compute_logps(PLAIN, return_routes=True)
            loss = GRPOLoss(kl_coef=0.1, kl_estimator="k2")
            return *scores, step_gradient(worker, lambda: worker.train_step(ROUTED, loss))[1]

    model, ranks = reference.load(path), config(path, parallel=parallel).parallel.world_size
    for forced, (logprobs, routes), gradient in on_ranks(ranks, lambda: [train("none"), train("full")])[0]:
        reference.assert_logprobs_close(forced, expected(path)[0])
        reference.assert_close(gradient, expected(path)[1])
        assert gradient["model.layers.1.mlp.gate.weight"].any()
        reference.assert_logprobs_close(logprobs, reference.logprobs(model, PLAIN))
        for sample, recorded in zip(PLAIN, routes, strict=True):
            routed_distribution(model, sample, natural := {})
            assert recorded.dtype == torch.uint8
            for layer, chosen in natural.items():
                assert torch.equal(recorded[:, layer].long().sort().values, chosen.sort().values)


@pytest.mark.parametrize("parallel", [{}, {"tp": 2, "pp": 2, "dp": 2, "ep": 2}], ids=str)
def test_metrics_count_mismatches_and_load_over_real_tokens(tiny, parallel):
    samples = with_random_routes([Sample(prompt=[n] * n, response=[4, 5, n], advantages=1, group=1) for n in (1, 2, 6)])
    options = config(tiny("moe-mixed"), parallel=parallel)

    def run():
        with MegatronWorker(options) as worker:
            _, routes = worker.compute_logps([s.replace(routed_experts=None) for s in samples], return_routes=True)
            recorded = [s.replace(routed_experts=r) for s, r in zip(samples, routes, strict=True)]
            return worker.forward_backward(samples, GRPOLoss()), worker.forward_backward(recorded, GRPOLoss())

    model, differs = reference.load(tiny("moe-mixed")), []
    for sample in samples:
        routed_distribution(model, sample, natural := {})
        differs += [
            (sample.routed_experts[:, at].sort().values != own.sort().values).any(1) for at, own in natural.items()
        ]
    loads = [torch.cat([s.routed_experts[:, layer] for s in samples]).flatten().bincount().float() for layer in (1, 2)]
    forced, replayed = on_ranks(options.parallel.world_size, run)[0]
    assert forced["routing/mismatch"] == pytest.approx(torch.cat(differs).float().mean().item())
    assert forced["routing/max_load"] == pytest.approx(max(load.max() / load.mean() for load in loads).item())
    assert replayed["routing/mismatch"] == 0


def test_a_prompt_is_shared_only_where_its_routes_agree(tiny):
    with MegatronWorker(config(tiny("moe"))) as worker:
        for group, computed in ((0, 5 + 1 + 1), (1, 6 + 6)):
            samples = with_random_routes(
                [Sample(prompt=[1] * 5, response=[n, 2], advantages=1, group=group) for n in (3, 4)]
            )
            assert worker.forward_backward(samples, GRPOLoss())["tokens/computed"] == computed


def test_conversations_are_recorded_and_replayed_as_a_tree(tiny):
    """A turn's routes agree with those of the others, except that every third sample's part from token 40 on."""
    path, plain = tiny("moe"), conversations()
    choices = torch.rand(2, 37, 4, 4, generator=torch.Generator().manual_seed(0)).argsort()[..., :2]
    samples = []
    for index, sample in enumerate(plain):
        tokens = torch.cat([sample.prompt, sample.response[:-1]])
        parted = (torch.arange(len(tokens)) >= 40) & (index % 3 == 0)
        samples.append(sample.replace(routed_experts=choices[parted.long(), tokens]))

    def run():
        with MegatronWorker(config(path, parallel={"cp": 2, "ep": 2})) as worker:
            _, routes = worker.compute_logps(plain, return_routes=True)
            unrouted = worker.forward_backward(plain, loss_from(lambda policy, batch: 0 * policy.logprobs))
            worker.optimizer_step()
            return routes, unrouted, *step_gradient(worker, lambda: worker.train_step(samples, GRPOLoss()))

    def objective(model):
        losses = [reference.clipped_surrogate(routed_distribution(model, sample), sample) for sample in samples]
        return reference.reduce(losses, samples, "token_mean")

    routes, unrouted, metrics, gradient = on_ranks(2, run)[0]
    reference.assert_close(gradient, reference.gradient_of(path, objective)[1])
    assert unrouted["tokens/computed"] < metrics["tokens/computed"] < sum(len(s.routed_experts) for s in samples) / 2
    model = reference.load(path)
    for sample, recorded in zip(plain, routes, strict=True):
        routed_distribution(model, sample, natural := {})
        assert torch.equal(recorded.long().sort().values, torch.stack([*natural.values()], 1).sort().values)


def test_routes_reach_neither_reference_nor_teacher_nor_critic(tiny):
    with (
        MegatronWorker(config(tiny("moe"))) as worker,
        MegatronWorker(config(tiny("llama", critic=True), model={"head": "value"})) as critic,
    ):
        worker.init_teacher_model(tiny("moe"))
        for score in (worker.compute_ref_logps, worker.compute_teacher_logps, critic.compute_values):
            torch.testing.assert_close(score(ROUTED), score(PLAIN), rtol=0, atol=0)
        assert worker.forward_backward(ROUTED, GKDLoss())["loss"] > 1e-3  # the same weights, on other routes


def test_filler_routes_are_distinct_and_spread_over_the_experts():
    from megatron_rl.model.routing import filler_routes

    assert filler_routes(2, 1, 2, 4).tolist() == [[[0, 1]], [[2, 3]]]
    assert all(len(set(row)) == 3 for row in filler_routes(9, 1, 3, 4)[:, 0].tolist())


def test_bad_routes_are_refused_by_sample(tiny):
    good = Sample(prompt=[1, 2], response=[3, 4, 5], routed_experts=[[[0, 0], [0, 1], [2, 3], [9, 9]]] * 4)

    def with_row(row):
        return good.replace(routed_experts=[*good.routed_experts[:3].tolist(), [[0, 0], [0, 1], row, [0, 0]]])

    cases = [
        (good.replace(routed_experts=good.routed_experts[:3]), r" has shape \[3, 4, 2\], not \[4, 4, 2\]"),
        (good.replace(routed_experts=None), " is missing"),
        (with_row([0, 0]), r"\[3, 2\] is \[0, 0\], which repeats an expert"),
        (with_row([-1, 2]), r"\[3, 2\] is \[-1, 2\], which is outside the model's 4 experts"),
        (with_row([1, 4]), r"\[3, 2\] is \[1, 4\], which is outside"),
        (with_row([1, 258]), r"\[3, 2\] is \[1, 258\], which is outside"),
    ]
    with MegatronWorker(config(tiny("moe-mixed"))) as worker, MegatronWorker(config(tiny("llama"))) as dense:
        for bad, message in cases:
            with pytest.raises(InputError, match=rf"samples\[1\].routed_experts{message}"):
                worker.compute_logps([good, bad])
        assert len(worker.compute_logps([good])) == 1  # the rows of dense layers are ignored
        with pytest.raises(InputError, match="has no experts"):
            dense.compute_logps([good])
        with pytest.raises(InputError, match="needs a model with experts"):
            dense.compute_logps(PLAIN, return_routes=True)


@pytest.mark.parametrize("name", ["moe-mixed", "granite", "deepseek"])
def test_the_embedded_engine_returns_the_routes_that_the_worker_takes(tiny, name):
    prompts, engine = [[3, 4, 5, 6], [7]], EmbeddedEngine(tiny(name), dtype="float32", device="cpu")
    groups = engine.generate(
        prompts, samples_per_prompt=4, max_new_tokens=8, stop_token_ids=range(6), return_routes=True
    )
    replies = [(prompt, reply) for prompt, group in zip(prompts, groups, strict=True) for reply in group]
    with MegatronWorker(config(tiny(name))) as worker:
        _, routes = worker.compute_logps([Sample(prompt=p, response=r.tokens) for p, r in replies], return_routes=True)
    torch.testing.assert_close(
        [reply.routed_experts.sort().values for _, reply in replies], [r.sort().values for r in routes]
    )
    assert len({len(reply.tokens) for _, reply in replies}) > 2
