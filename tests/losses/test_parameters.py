"""A loss's own parameters are found by name, and trained, saved and resumed as torch would train them."""

import math
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from megatron_rl import InputError, LossError, MegatronWorker
from megatron_rl.losses import OPSM, GRPOLoss, LossBase, LossOutput, SFTLoss
from megatron_rl.losses.base import parameters_of
from tests.support import reference
from tests.support.documented import documented
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import PROBE_LR, config, step_gradient, weights

SAMPLES = [sample.replace(extra={"reward": at / 10}) for at, sample in enumerate(make_samples())]
LOG_Z = torch.zeros((), requires_grad=True)
FlowLoss = documented("FlowLoss")


@dataclass(slots=True)
class Slotted:
    value: object


@dataclass(frozen=True, kw_only=True)
class Holder(SFTLoss):
    held: object = LOG_Z


@dataclass(frozen=True, kw_only=True)
class Learned(OPSM):
    scale: object = LOG_Z


def seeded_layer(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return torch.nn.Linear(2, 3)


@dataclass(frozen=True, kw_only=True)
class Layered(LossBase):
    layer: torch.nn.Module = field(default_factory=seeded_layer)
    parameter_lr: float | None = None

    def forward(self, policy, batch):
        return LossOutput(self.of(policy.logprobs))

    def of(self, logprobs):
        return self.layer(torch.stack([logprobs, logprobs.exp()], 1)).square().sum(1)

    def on(self, model, samples=SAMPLES):
        values = [self.of(reference.chosen(reference.distribution(model, sample), sample)) for sample in samples]
        return reference.reduce(values, samples, "token_mean")

    def named(self):
        return {f"Layered.layer.{name}": one for name, one in self.layer.named_parameters()}


@pytest.fixture(scope="module")
def worker(tiny):
    with MegatronWorker(config(tiny("llama"), optimizer={"lr": 1e-4})) as worker:
        yield worker


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: Holder(held=torch.ones(1, requires_grad=True)), ["Holder.held"]),
        (lambda: Holder(held=torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))), ["Holder.held.0.weight"]),
        (lambda: Holder(held={"a": [1, SimpleNamespace(b=Slotted(LOG_Z))]}), ["Holder.held['a'][1].b.value"]),
        (lambda: Holder(held=partial(torch.add, other=LOG_Z)), ["Holder.held.keywords['other']"]),
        (lambda: loss_from(None, log_z=LOG_Z), ["AdHocLoss.log_z"]),
        (lambda: GRPOLoss() + 0.1 * Holder() + Holder(), ["Holder.held"]),
        (lambda: FlowLoss() + SFTLoss() + FlowLoss(), ["FlowLoss.log_z", "FlowLoss#2.log_z"]),
        (lambda: GRPOLoss(corrections=(Learned(delta=1),)), ["GRPOLoss.corrections[0].scale"]),
    ],
)
def test_parameters_are_named_by_class_and_path(make, names):
    assert list(parameters_of(make())) == names


TWO_RANKS = [*({"parallel": {axis: 2}} for axis in ("tp", "cp", "pp")), {"parallel": {"dp": 2}, "backend": "fsdp"}]
FOUR_RANKS = [{"parallel": {"dp": 2, axis: 2}} for axis in ("tp", "cp", "pp")]


@pytest.mark.parametrize(
    "layouts", [TWO_RANKS, pytest.param(FOUR_RANKS, marks=[pytest.mark.slow, pytest.mark.large])], ids=["two", "four"]
)
def test_the_gradient_is_the_same_in_every_layout(tiny, layouts):
    path, loss = tiny("qwen3"), Layered()
    configs = [config(path, packing={"max_tokens": 24}, **sections) for sections in layouts]

    def run(options):
        def step():
            for part in (SAMPLES[:1], SAMPLES[1:]):  # with DP, the first leaves a rank only filler
                worker.forward_backward(part, Layered(layer=seeded_layer(worker.parallel_info.rank)))
            return worker.optimizer_step()

        with MegatronWorker(options) as worker:
            return *step_gradient(worker, step), worker.get_loss_parameters()

    wanted = reference.gradient_of(path, loss.on)[1] | {name: one.grad for name, one in loss.named().items()}
    for results in on_ranks(configs[0].parallel.world_size, lambda: list(map(run, configs))):
        for metrics, found, after in results:
            found |= {name: (before.detach() - after[name]) / PROBE_LR for name, before in loss.named().items()}
            reference.assert_close(found, wanted)
            assert metrics["grad_norm"] == pytest.approx(reference.norm(wanted), rel=1e-5)


@pytest.mark.parametrize(("backend", "own_lr"), [("megatron", 0.05), ("fsdp", None)])
def test_steps_match_torchs_adamw_with_one_clipped_norm(tiny, backend, own_lr):
    path, given, theirs = tiny("qwen3"), Layered(parameter_lr=own_lr), Layered()
    model, settings = reference.load(path), {"eps": 1e-2, "betas": (0.8, 0.9)}
    everything = [*model.parameters(), *theirs.layer.parameters()]
    groups = [{"params": [one], "weight_decay": 0.1 * (one.ndim > 1)} for one in everything]
    optimizer = torch.optim.AdamW(groups, **settings)
    settings |= {"lr": 0.01, "warmup_steps": 3, "weight_decay": 0.1, "clip_grad": 0.5}
    with MegatronWorker(config(path, backend=backend, optimizer=settings)) as worker:
        for step in range(1, 4):
            theirs.on(model).backward()
            norm = float(torch.nn.utils.clip_grad_norm_(everything, 0.5))
            for at, group in enumerate(optimizer.param_groups):
                group["lr"] = own_lr if own_lr and at >= len(everything) - 2 else 0.01 * step / 3
            optimizer.step()
            optimizer.zero_grad()
            assert worker.train_step(SAMPLES, given)["grad_norm"] == pytest.approx(norm, rel=1e-4)
        reference.assert_close(worker.get_loss_parameters(), theirs.named())
        reference.assert_close(weights(worker), reference.as_checkpoint(model))
    torch.testing.assert_close(given.named(), Layered().named(), rtol=0, atol=0)
    assert given.layer.weight.grad is None


def test_the_worker_keeps_them_through_other_losses_dropped_steps_and_checkpoints(tiny, tmp_path):
    options, close = config(tiny("llama"), optimizer={"lr": 1e-3}), partial(torch.testing.assert_close, rtol=0, atol=0)

    def log_z():
        return worker.get_loss_parameters()["FlowLoss.log_z"].item()

    def seen_by_prepare(self, samples, logprobs):
        return [sample.replace(extra={"reward": self.log_z.item() / 15 + 1}) for sample in samples]

    with MegatronWorker(options) as worker:
        worker.save_checkpoint(tmp_path / "start")
        other = FlowLoss(log_z=torch.tensor(5.0, requires_grad=True))
        assert worker.evaluate(SAMPLES, other)["log_z"] == 5
        worker.forward_backward(SAMPLES, other)
        worker.zero_grad()
        assert worker.get_loss_parameters() == {}
        worker.train_step(SAMPLES, FlowLoss())
        first = log_z()
        assert first == pytest.approx(0.1)  # Adam's first step is its rate
        worker.train_step(SAMPLES, SFTLoss())
        infinite = loss_from(lambda policy, batch: policy.logprobs * math.inf, reduction="sequence_sum")
        assert worker.train_step(SAMPLES, FlowLoss() + infinite)["skipped_step"]
        worker.offload_to_cpu()
        assert log_z() == first
        worker.reload_to_gpu()
        assert worker.evaluate(SAMPLES, other)["log_z"] == first
        balanced = type("FlowLoss", (FlowLoss,), {"prepare": seen_by_prepare})()
        shifted = [sample.replace(extra={"reward": first / 15 + 1}) for sample in SAMPLES]
        assert worker.evaluate(SAMPLES, balanced) == worker.evaluate(shifted, FlowLoss())
        worker.save_checkpoint(tmp_path / "saved")
        wanted = worker.train_step(SAMPLES[:4], FlowLoss(beta=-3)), worker.get_loss_parameters(), weights(worker)
    with MegatronWorker(options) as worker:
        worker.load_checkpoint(tmp_path / "saved")
        assert log_z() == first
        close(
            (worker.train_step(SAMPLES[:4], FlowLoss(beta=-3)), worker.get_loss_parameters(), weights(worker)), wanted
        )
        worker.reset_optimizer()
        before = log_z()
        worker.train_step(SAMPLES, FlowLoss(beta=-15))
        assert before - log_z() == pytest.approx(0.1)
        worker.load_checkpoint(tmp_path / "start")
        worker.train_step(SAMPLES, FlowLoss())
        assert log_z() == first


def test_a_gradient_that_is_not_finite_only_in_a_parameter_skips_the_step(worker):
    loss = loss_from(lambda policy, batch: policy.logprobs + LOG_Z.sqrt(), root=LOG_Z)
    assert worker.train_step(SAMPLES, loss)["skipped_step"]
    assert worker.get_loss_parameters()["AdHocLoss.root"] == 0


def test_what_cannot_be_trained_is_refused_by_name(worker):
    with pytest.raises(LossError, match=r"Holder\.held is a trainable parameter, but .* never change"):
        worker.train_step(SAMPLES, Holder())
    worker.train_step(SAMPLES, FlowLoss())
    refused = {
        r"FlowLoss.log_z has shape \[2\]": FlowLoss(log_z=torch.zeros(2, requires_grad=True)),
        "Holder.held is a trainable parameter in torch.bfloat16": Holder(
            held=LOG_Z.detach().bfloat16().requires_grad_()
        ),
        "in a set": Holder(held={LOG_Z}),
        r"Holder.held\[1\] was computed from a parameter": Holder(held=[LOG_Z, LOG_Z.exp()]),
        "is a weight of the model": Holder(held=[next(worker.model_chunks[0].parameters())]),
        "parameter_lr=nan": FlowLoss(parameter_lr=math.nan),
    }
    for message, loss in refused.items():
        with pytest.raises(InputError, match=message):
            worker.train_step(SAMPLES, loss)


def test_a_parameter_of_a_closure_or_a_global_is_found_in_the_graph(worker):
    layer, version = torch.nn.Linear(1, 1), worker.weight_version
    for forward in (lambda p, b: p.logprobs + LOG_Z, lambda p, b: layer(p.logprobs[:, None])[:, 0]):
        with pytest.raises(LossError, match="trainable parameter that it does not hold"):
            worker.train_step(SAMPLES, loss_from(forward))
    assert worker.weight_version == version


def test_frozen_modules_cycles_and_a_losss_own_temporary_leaves_pass(worker):
    def with_slope(policy, batch):
        point = policy.logprobs.detach().requires_grad_()
        return policy.logprobs * torch.autograd.grad(point.exp().sum(), point, create_graph=True)[0]

    held = [torch.nn.Linear(1, 1).requires_grad_(False), torch.ones(1), torch]
    held.append(held)
    for loss in (Holder(held=held), loss_from(with_slope)):
        assert worker.train_step(SAMPLES, loss)["grad_norm"] > 0
