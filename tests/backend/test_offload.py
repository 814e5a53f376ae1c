import gc

import pytest
import torch

from megatron_rl import InputError, MegatronWorker
from megatron_rl.losses import GKDLoss, GRPOLoss
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights

LOSS = GRPOLoss(kl_coef=0.1) + GKDLoss()


def train(options, teacher, offload):
    with MegatronWorker(options) as worker:
        worker.init_teacher_model(teacher)
        samples = make_samples()
        for _ in range(3):
            for part in (samples[:5], samples[5:]):  # also between steps, and with half a step's gradient
                for keep_weights in (True, False, False, True) * offload:
                    worker.offload_to_cpu(keep_weights=keep_weights)
                worker.reload_to_gpu()
                worker.reload_to_gpu()
                worker.forward_backward(part, LOSS)
            worker.optimizer_step()
            worker.reset_reference()
        return weights(worker)


@pytest.mark.parametrize(
    ("size", "sections"),
    [
        (1, {"lora": {"r": 2, "target_modules": "all-linear"}}),
        (2, {"parallel": {"dp": 2, "ep": 2}, "model": {"dtype": "bfloat16"}}),
    ],
    ids=["lora", "bf16-ep2"],
)
def test_offloading_changes_no_bit_of_the_training(tiny, size, sections):
    options, teacher = config(tiny("moe"), optimizer={"lr": 0.01}, **sections), tiny("qwen3")
    for plain, offloaded in on_ranks(size, lambda: [train(options, teacher, offload) for offload in (False, True)]):
        torch.testing.assert_close(offloaded, plain, rtol=0, atol=0)


def bytes_under(tensors):
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_memory_of_every_model_and_of_the_optimizer_is_freed(tiny, dtype):
    options, teacher = config(tiny("moe"), optimizer={"lr": 0.01}, model={"dtype": dtype}), tiny("qwen3")

    def run():
        with MegatronWorker(options) as worker:
            worker.init_teacher_model(teacher)
            worker.train_step(make_samples(), LOSS)
            gc.collect()
            tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
            held = [one for one in tensors if one.is_floating_point()]
            before = bytes_under(held)
            worker.offload_to_cpu()
            return bytes_under(held) / before

    assert on_ranks(1, run)[0] < 0.02  # the dispatchers keep the last micro-batch's router scores


def test_an_offloaded_worker_says_so_and_exports_only_if_it_kept_its_weights(tiny):
    with MegatronWorker(config(tiny("llama"))) as worker:
        worker.train_step(make_samples(), GRPOLoss())
        trained, stream = weights(worker), worker.export_weights(bucket_bytes=1)
        worker.offload_to_cpu(keep_weights=True)
        torch.testing.assert_close(weights(worker), trained, rtol=0, atol=0)
        with pytest.raises(InputError, match=r"offloaded to the CPU. Call reload_to_gpu\(\)"):
            worker.train_step(make_samples(), GRPOLoss())
        worker.offload_to_cpu()
        for use in (lambda: worker.compute_logps(make_samples()), worker.export_weights, lambda: next(stream)):
            with pytest.raises(InputError, match="offloaded"):
                use()
        assert worker.weight_version == 1
