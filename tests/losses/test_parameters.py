"""Nothing would train a loss's own parameter, so it is refused."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from megatron_rl import InputError, LossError, MegatronWorker
from megatron_rl.losses import OPSM, GRPOLoss, SFTLoss
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.workers import config

SAMPLES = make_samples()
LOG_Z = torch.zeros((), requires_grad=True)


@dataclass(slots=True)
class Slotted:
    value: object


@dataclass(frozen=True, kw_only=True)
class Holder(SFTLoss):
    held: object


@dataclass(frozen=True, kw_only=True)
class Learned(OPSM):
    scale: object = LOG_Z


@pytest.fixture(scope="module")
def worker(tiny):
    with MegatronWorker(config(tiny("llama"), optimizer={"lr": 1e-4})) as worker:
        yield worker


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Holder(held=LOG_Z), "Holder.held"),
        (lambda: Holder(held=torch.nn.Sequential(torch.nn.Linear(1, 1))), "Holder.held.0.weight"),
        (lambda: Holder(held={"a": [1, SimpleNamespace(b=Slotted(LOG_Z))]}), "Holder.held['a'][1].b.value"),
        (lambda: Holder(held=partial(torch.add, other=LOG_Z)), "Holder.held.keywords['other']"),
        (lambda: loss_from(None, log_z=LOG_Z), "AdHocLoss.log_z"),
        (lambda: GRPOLoss() + 0.1 * Holder(held=LOG_Z), "Holder.held"),
        (lambda: GRPOLoss(corrections=(Learned(delta=1),)), "GRPOLoss.corrections[0].scale"),
    ],
)
def test_a_parameter_that_a_loss_holds_is_refused_by_name(worker, make, name):
    with pytest.raises(InputError) as caught:
        worker.train_step(SAMPLES, make())
    assert f"{name} is a trainable parameter" in str(caught.value)


def test_a_parameter_of_a_closure_or_a_global_is_found_in_the_graph(worker):
    layer, version = torch.nn.Linear(1, 1), worker.weight_version
    for forward in (lambda p, b: p.logprobs + LOG_Z, lambda p, b: layer(p.logprobs[:, None])[:, 0]):
        with pytest.raises(LossError, match="trainable parameter of its own"):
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
