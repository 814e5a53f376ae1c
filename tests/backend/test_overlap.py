"""Overlapped reduction and gathering change when the collectives run, and nothing else."""

from dataclasses import dataclass

import pytest
import torch

from megatron_rl import MegatronWorker
from megatron_rl.errors import InputError, LossError
from megatron_rl.losses import GRPOLoss
from tests.support import reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import PROBE_LR, config, step_gradient, weights

SAMPLES = make_samples()
OVERLAP = {"overlap": True, "bucket_size": 2000}
CASES = {
    "dp2": ("qwen3", {"parallel": {"dp": 2}}),
    "pp2-vpp2-ep2-tied": ("moe-tied", {"parallel": {"pp": 2, "vpp": 2, "dp": 2, "ep": 2}}),
    "tp2-cp2-recomputed": ("qwen3", {"parallel": {"tp": 2, "cp": 2}, "model": {"recompute": "full"}}),
}


@dataclass(frozen=True, kw_only=True)
class Failing(GRPOLoss):
    def forward(self, policy, batch):
        raise ArithmeticError


class Watched(MegatronWorker):
    def optimizer_step(self, lr=None):
        self.begun_early = len(self._training.models.policy._optimizer.overlap.reducing)
        return super().optimizer_step(lr)


@pytest.mark.parametrize(
    "case", ["dp2", "pp2-vpp2-ep2-tied", pytest.param("tp2-cp2-recomputed", marks=pytest.mark.slow)]
)
def test_overlap_gives_the_gradient_of_transformers_and_the_same_later_steps(tiny, case):
    name, sections = CASES[case]
    path, sections = tiny(name, num_hidden_layers=8 if "vpp" in case else 3), sections | {"packing": {"max_tokens": 28}}

    def train(options):  # a rate that rounds nothing, since the shards end at other places
        with MegatronWorker(
            config(path, optimizer={"name": "sgd", "lr": 0.125, "clip_grad": 0, **options}, **sections)
        ) as worker:
            worker.train_step(SAMPLES, GRPOLoss())
            worker.train_step(SAMPLES[:1], GRPOLoss())  # one DP rank runs only filler
            with pytest.raises(LossError):
                worker.train_step(SAMPLES, Failing())
            worker.forward_backward(SAMPLES[:2], GRPOLoss())
            worker.train_step(SAMPLES[2:4], GRPOLoss())
            return weights(worker)

    def run():
        optimizer = {"name": "sgd", "lr": PROBE_LR, "clip_grad": 0, **OVERLAP}
        with Watched(config(path, optimizer=optimizer, **sections)) as worker:
            _, gradient = step_gradient(worker, lambda: worker.train_step(SAMPLES, GRPOLoss()))
        return gradient, worker.begun_early, train(OVERLAP), train({})

    ranks = on_ranks(config(path, **sections).parallel.world_size, run)
    _, wanted = reference.gradient(path, SAMPLES, fp64=True)
    for gradient, _, overlapped, plain in ranks:
        reference.assert_close(gradient, wanted)
        torch.testing.assert_close(overlapped, plain, rtol=0, atol=0)
    assert ranks[0][1] > 1


@pytest.mark.parametrize("options", [OVERLAP, {"overlap": True}], ids=["early-buckets", "none-begun"])
def test_a_second_pass_inside_train_step_is_refused(tiny, options):
    class Twice(MegatronWorker):
        def forward_backward(self, samples, loss):
            super().forward_backward(samples, loss)
            return super().forward_backward(samples, loss)

    with Twice(config(tiny("qwen3"), optimizer=options)) as worker, pytest.raises(InputError, match="only once"):
        worker.train_step(SAMPLES, GRPOLoss())
