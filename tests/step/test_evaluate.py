"""Entropies, `evaluate` and `zero_grad`: what they return, and that they leave no trace in a step."""

import pytest
import torch

from megatron_rl import InputError, LossError, MegatronWorker
from megatron_rl.losses import GRPOLoss, SFTLoss
from tests.support import reference
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.routes import with_random_routes
from tests.support.workers import config, weights

SAMPLES, OTHERS = make_samples(), make_samples(seed=1)
SMALL = {"packing": {"max_tokens": 24}}
LAYOUTS = {
    "overlap-balance": (
        "glm",
        {"parallel": {"dp": 2, "ep": 2}, "moe": {"aux_loss_coef": 0.1}, "optimizer": {"lr": 1e-2, "overlap": True}},
    ),
    "fsdp": ("qwen3", {"parallel": {"dp": 2}, "backend": "fsdp", "optimizer": {"lr": 1e-2}}),
}


def noisy(policy, batch):
    """It draws random numbers, and differentiates a term of its own."""
    slope = torch.autograd.grad(policy.logprobs.exp().sum(), policy.logprobs)[0]
    return policy.logprobs * slope * torch.rand_like(slope)


def entropies(path, temperature):
    model = reference.load(path)
    with torch.no_grad():
        rows = [reference.distribution(model, sample, temperature) for sample in SAMPLES]
    return [-(one.exp() * one).sum(1) * reference.mask_of(s) for one, s in zip(rows, SAMPLES, strict=True)]


def test_entropies_and_metrics_match_transformers(tiny):
    path, layouts = tiny("qwen3"), [{"parallel": {axis: 2}} for axis in ("tp", "cp", "pp")]

    def run(sections):
        with MegatronWorker(config(path, temperature=0.7, **SMALL, **sections)) as worker:
            both, metrics = worker.compute_logps(SAMPLES, return_entropy=True), worker.evaluate(SAMPLES, GRPOLoss())
            torch.testing.assert_close(both[0], worker.compute_logps(SAMPLES), rtol=0, atol=0)
            assert all(one.grad is None for chunk in worker.model_chunks for one in chunk.parameters())
            return both, metrics

    wanted, loss = entropies(path, 0.7), reference.gradient(path, SAMPLES, temperature=0.7)[0]
    layouts.append({"parallel": {"dp": 2}, "backend": "fsdp"})
    for (logprobs, entropy), metrics in on_ranks(2, lambda: list(map(run, layouts)))[0]:
        reference.assert_logprobs_close(logprobs, reference.logprobs(reference.load(path), SAMPLES, 0.7))
        reference.assert_logprobs_close(entropy, wanted)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
        # A training step would leave out the sample whose advantage is zero.
        assert metrics["entropy"] == pytest.approx(float(torch.cat(wanted).sum()) / metrics["tokens/trained"], rel=1e-5)


def test_routes_come_last_and_evaluate_replays_them(tiny):
    samples = with_random_routes(SAMPLES)
    with MegatronWorker(config(tiny("moe"))) as worker:
        logprobs, entropy, routes = worker.compute_logps(samples, return_entropy=True, return_routes=True)
        torch.testing.assert_close((logprobs, routes), worker.compute_logps(samples, return_routes=True))
        torch.testing.assert_close(entropy, worker.compute_logps(samples, return_entropy=True)[1])
        replayed, natural = (worker.evaluate(one, SFTLoss())["loss"] for one in (samples, SAMPLES))
        assert natural != replayed == pytest.approx(worker.train_step(samples, SFTLoss())["loss"], rel=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluate_and_a_dropped_gradient_change_no_bit_of_the_updates(tiny, layout):
    name, sections = LAYOUTS[layout]
    options, loss = config(tiny(name), **SMALL, **sections), loss_from(noisy)

    def train(disturb):
        def evaluate():
            if disturb:
                worker.evaluate(OTHERS, loss + GRPOLoss(kl_coef=0.1))
                with pytest.raises(LossError, match="ZeroDivisionError"):
                    worker.evaluate(OTHERS[:1], loss_from(lambda policy, batch: 1 / 0))

        with MegatronWorker(options) as worker:
            metrics = [worker.train_step(SAMPLES, loss)]
            evaluate()  # with overlap, the new weights are still on their way
            worker.forward_backward(SAMPLES[:6], loss)
            evaluate()
            worker.forward_backward(SAMPLES[6:], loss)
            metrics.append(worker.optimizer_step())
            if disturb:
                worker.forward_backward(OTHERS, GRPOLoss(reduction="sequence_sum"))
                worker.zero_grad()
                worker.zero_grad()
                with pytest.raises(InputError, match="no gradient to apply"):
                    worker.optimizer_step()
            metrics.append(worker.train_step(SAMPLES, GRPOLoss()))
            return metrics, weights(worker)

    for plain, disturbed in on_ranks(2, lambda: (train(False), train(True))):
        torch.testing.assert_close(disturbed, plain, rtol=0, atol=0)
