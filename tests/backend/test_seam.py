"""A second backend can rely on this: the step uses only `Backend`, and the head's weight only in the head's call."""

import pytest
import torch

from megatron_rl import MegatronWorker
from megatron_rl.backend.base import Backend
from megatron_rl.backend.megatron.backend import MegatronBackend
from megatron_rl.losses import GKDLoss, GRPOLoss
from tests.support import reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, step_gradient, weights

SAMPLES = make_samples()


class Wrapped(Backend):
    """Has the members that `Backend` declares, and no others."""

    check, joined = MegatronBackend.check, MegatronBackend.joined

    def __init__(self, pretrained, config, device, kernels):
        super().__init__(pretrained, config, device, kernels)
        inner = MegatronBackend(pretrained, config, device, kernels)
        vars(self).update(
            {name: getattr(inner, name) for name in {*Backend.__abstractmethods__, *Backend.__annotations__}}
        )


Wrapped.__abstractmethods__ = frozenset()


def test_every_verb_needs_only_what_backend_declares(tiny, tmp_path, monkeypatch):
    def run(folder):
        with MegatronWorker(config(tiny("moe"), optimizer={"lr": 1e-2})) as worker:
            worker.init_teacher_model(tiny("qwen3"), offload=True)
            worker.train_step(SAMPLES, GRPOLoss(kl_coef=0.1))
            worker.reset_reference()
            worker.save_checkpoint(folder / "saved")
            worker.reset_optimizer()
            worker.offload_to_cpu()
            worker.reload_to_gpu()
            worker.load_checkpoint(folder / "saved")
            worker.train_step(SAMPLES, GKDLoss())
            worker.save_hf(folder / "model")
            return weights(worker), worker.compute_logps(SAMPLES, return_routes=True)

    wanted = run(tmp_path / "plain")
    monkeypatch.setattr("megatron_rl.worker.backend_class", lambda config: Wrapped)
    torch.testing.assert_close(run(tmp_path / "wrapped"), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("samples", [SAMPLES, SAMPLES[:1]], ids=["all", "one-rank-has-none"])
def test_every_micro_batch_calls_the_head_and_its_weight_is_read_only_there(tiny, samples):
    path = tiny("qwen3")

    def run():
        with MegatronWorker(config(path, parallel={"dp": 2}, packing={"max_tokens": 24})) as worker:
            chunk, passes, heads = worker.model_chunks[0], [], []
            whole = chunk.output_layer.weight.detach().clone()

            def gather(head, arguments):
                heads.append(head.weight.data.copy_(whole))

            def free(head, *unused):  # its backward pass reads the weight again, so FSDP would gather it once more
                head.weight.data.fill_(torch.nan)
                unused[1].register_hook(lambda grad: head.weight.data.copy_(whole).sum() * 0 + grad)

            def step():
                chunk.output_layer.weight.data.fill_(torch.nan)
                return worker.train_step(samples, GRPOLoss())

            chunk.register_forward_pre_hook(lambda *unused: passes.append(1))
            chunk.output_layer.register_forward_pre_hook(gather)
            chunk.output_layer.register_forward_hook(free)
            return step_gradient(worker, step)[1], len(passes), len(heads)

    for gradient, passes, heads in on_ranks(2, run):
        assert passes == heads > 0
        reference.assert_close(gradient, reference.gradient(path, samples)[1])
