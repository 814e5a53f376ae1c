import pytest
import torch

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support.models import make_samples
from tests.support.workers import config, weights


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [("bfloat16", {"lr": 0.01, "betas": (0.8, 0.9)}), ("float32", {"name": "sgd", "lr": 0.5, "momentum": 0.9})],
    ids=["bf16-adamw", "fp32-sgd"],
)
def test_an_offloaded_optimizer_takes_the_same_clipped_steps(tiny, dtype, optimizer):
    optimizer = optimizer | {"clip_grad": 0.1, "weight_decay": 0.1, "warmup_steps": 2}

    def train(offload):
        path, changed = tiny("moe", num_hidden_layers=2), optimizer | {"offload": offload}
        with MegatronWorker(config(path, model={"dtype": dtype}, optimizer=changed)) as worker:
            norms = []
            for step in range(4):
                norms.append(worker.train_step(make_samples()[:4], GRPOLoss())["grad_norm"])
                if step == 1:
                    worker.reset_optimizer()
            if dtype == "bfloat16":  # Megatron's name for a master weight on the device
                assert {one.main_param is None for one in worker.model_chunks[0].parameters()} == {offload}
            return norms, weights(worker)

    plain = train(False)
    assert min(plain[0]) > 0.1
    torch.testing.assert_close(train(True), plain, rtol=0, atol=0)
