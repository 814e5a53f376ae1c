"""Entropies, `evaluate`, `prepare` and a loss's own parameters on the CUDA branch."""

import pytest
import torch

from megatron_rl import MegatronWorker
from tests.support import reference
from tests.support.documented import documented
from tests.support.models import make_samples
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.workers import config, step_gradient

SAMPLES = [sample.replace(extra={"reward": at / 10}) for at, sample in enumerate(make_samples())]


def test_they_give_the_cpus_results_and_no_micro_batch_waits(tiny, tmp_path):
    path = tiny("qwen3")
    loss = documented("ListwiseLoss")() + documented("ForkingTokensLoss")() + documented("FlowLoss")(beta=1)

    def train(options, gpu=None):
        with MegatronWorker(options) as worker:
            entropies = worker.compute_logps(SAMPLES, return_entropy=True)[1]
            value = worker.evaluate(SAMPLES, loss)["loss"]
            gradient = step_gradient(worker, lambda: worker.train_step(SAMPLES, loss))[1]
            worker.save_checkpoint(tmp_path / options.device)
            worker.offload_to_cpu()
            learned = {name: one.cpu() for name, one in gradient.items()} | worker.get_loss_parameters()
            return entropies, value, learned, gpu and {where.partition(":")[0] for where, _ in gpu.waits}

    on_cuda = config(path, parallel={"dp": 2}, packing={"max_tokens": 48}).model_copy(update={"device": "cuda"})
    wanted = train(config(path))
    for entropies, value, learned, waits in on_pretend_gpus(2, lambda gpu: train(on_cuda, gpu)):
        torch.testing.assert_close(entropies, wanted[0])
        assert value == pytest.approx(wanted[1], rel=1e-5)
        reference.assert_close(learned, wanted[2])
        assert "step/loss_parameters.py" in waits  # once a call, for the gradient
        assert not [where for where in waits if where.startswith(("losses/", "step/objective", "step/policy"))]
