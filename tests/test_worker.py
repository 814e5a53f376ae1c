"""The worker without Ray: its life cycle, and what it refuses."""

import gc

import psutil
import pytest
import torch
import torch.distributed as dist

from megatron_rl import InputError, LossError, MegatronWorker, WorkerError
from megatron_rl.losses import GRPOLoss, LossOutput
from tests.support import reference
from tests.support.bad_input import BAD_BATCHES, BUDGET, GOOD
from tests.support.losses import loss_from
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.runs import torchrun
from tests.support.workers import config, step_gradient

SAMPLES = make_samples()


def test_bad_input_is_refused_on_every_rank_and_loses_no_gradient(tiny):
    options = config(tiny("qwen3"), parallel={"dp": 2, "pp": 2}, packing={"max_tokens": BUDGET})

    def run():
        with MegatronWorker(options) as worker:
            with pytest.raises(InputError, match="Call forward_backward first"):
                worker.optimizer_step()
            worker.forward_backward(SAMPLES, GRPOLoss())
            for samples, message in BAD_BATCHES:
                with pytest.raises(InputError, match=message):
                    worker.train_step(samples, GRPOLoss())
            for loss, message in [
                (GRPOLoss, "must be an instance"),
                (GRPOLoss(reduction="sequence_sum"), "share a reduction"),
                (loss_from(None, requires=("weight",)), r"samples\[0\].extra\['weight'\] is missing"),
                (loss_from(None, whole_groups=True), r"samples\[0\].group is missing"),
            ]:
                with pytest.raises(InputError, match=message):
                    worker.train_step([GOOD], loss)
            rank = dist.get_rank()
            for change in ({"advantages": rank + 1}, {"extra": {"weight": rank}}, {"group": rank or None}):
                with pytest.raises(InputError, match="different samples"):
                    worker.train_step([GOOD, GOOD.replace(**change)], GRPOLoss())
            with pytest.raises(InputError, match=r"rank 2: samples is empty"):
                worker.compute_logps([] if dist.get_rank() == 2 else [GOOD])
            return step_gradient(worker, worker.optimizer_step)[1]

    reference.assert_close(on_ranks(4, run)[0], reference.gradient(tiny("qwen3"), SAMPLES)[1])


def test_a_faulty_loss_is_reported_on_every_rank_and_the_next_step_is_clean(tiny):
    options = config(tiny("qwen3"), parallel={"tp": 2, "pp": 2}, packing={"max_tokens": BUDGET})
    faults = [
        (lambda policy, batch: 1 / 0, r"(?s)rank 2: AdHocLoss failed on samples\[.*ZeroDivisionError"),
        (lambda policy, batch: policy.logprobs.mean(), r"shape \[\], as if it took a mean"),
        (lambda policy, batch: policy.logprobs[:, None], "Return them unreduced"),
        (lambda policy, batch: policy.logprobs.detach(), "do not depend on the policy"),
        (lambda policy, batch: policy.logprobs * batch["ref_logprobs"], r"samples\[\d+\] has no 'ref_logprobs'"),
        (lambda policy, batch: batch.group_sum(policy.logprobs), "Set whole_groups"),
        (lambda policy, batch: LossOutput(policy.logprobs, {"loss": policy.logprobs}), "reports 'loss' itself"),
    ]

    def run():
        with MegatronWorker(options) as worker:
            for forward, message in faults:
                worker.forward_backward(SAMPLES[:2], GRPOLoss())
                with pytest.raises(LossError, match=message):
                    worker.train_step(SAMPLES, loss_from(forward))
            return step_gradient(worker, lambda: worker.train_step(SAMPLES, GRPOLoss()))[1]

    reference.assert_close(on_ranks(4, run)[0], reference.gradient(tiny("qwen3"), SAMPLES)[1])


def test_a_stale_sample_needs_old_logprobs(tiny):
    with MegatronWorker(config(tiny("llama"), optimizer={"lr": 1e-3})) as worker:
        sample = GOOD.replace(weight_version=worker.weight_version)
        [old] = worker.compute_logps([sample])
        worker.train_step([sample], GRPOLoss())
        with pytest.raises(InputError, match="no old_logprobs"):
            worker.train_step([sample], GRPOLoss())
        assert worker.train_step([sample.replace(old_logprobs=old)], GRPOLoss())["ratio"] > 1


def test_workers_share_a_process_and_leave_nothing_behind(tiny):
    first, second = MegatronWorker(config(tiny("qwen3-tied"))), MegatronWorker(config(tiny("qwen3")))
    with pytest.raises(InputError, match="Another worker"):
        MegatronWorker(config(tiny("qwen3"), parallel={"tp": 2}))
    first.shutdown()
    first.shutdown()
    with pytest.raises(WorkerError, match="shut down"):
        first.compute_logps(SAMPLES)
    reference.assert_logprobs_close(
        second.compute_logps(SAMPLES), reference.logprobs(reference.load(tiny("qwen3")), SAMPLES)
    )
    second.shutdown()
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        ("qwen3", {}),
        ("deepseek", {"model": {"recompute": "full"}}),
        ("qwen2-moe", {"moe": {"dispatcher": "allgather"}}),
        ("moe", {"parallel": {"pp": 2, "vpp": 2}, "optimizer": {"overlap": True}}),
    ],
)
def test_shutdown_frees_weights_and_sockets_without_waiting_for_the_garbage_collector(tiny, name, sections):
    options = config(tiny(name), **sections)

    def run():
        gc.disable()
        left = []
        for _ in range(3):
            with MegatronWorker(options) as worker:
                worker.train_step(SAMPLES, GRPOLoss())
            left.append((sum(type(one) is torch.nn.Parameter for one in gc.get_objects()), psutil.Process().num_fds()))
        return left

    for left in on_ranks(options.parallel.world_size, run):
        assert left == [(0, left[0][1])] * 3  # Megatron keeps a few groups in its globals until the next worker


def test_a_layout_that_needs_more_ranks_says_how_to_get_them(tiny):
    with pytest.raises(InputError, match=r"2 ranks, but there are 1\. Use WorkerGroup"):
        MegatronWorker(config(tiny("qwen3"), parallel={"dp": 2}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused(tiny):
    with pytest.raises(InputError, match="no GPU is visible"):
        MegatronWorker(config(tiny("qwen3")).model_copy(update={"device": "cuda"}))


def test_torchrun_ranks_get_the_same_right_result_from_a_second_worker_too(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, torch\n"
        "from megatron_rl.losses import GRPOLoss\n"
        "from tests.support import models, workers\n"
        "workers.train_once(workers.config(sys.argv[1], parallel={'dp': 2}), models.make_samples(), GRPOLoss())\n"
        "config = workers.config(sys.argv[1], parallel={'tp': 2})\n"
        "torch.save(workers.train_once(config, models.make_samples(), GRPOLoss())[1], os.environ['RANK'])\n"
    )
    torchrun(tmp_path, script, tiny("qwen3"))
    for rank in "01":
        reference.assert_close(torch.load(tmp_path / rank), reference.gradient(tiny("qwen3"), SAMPLES)[1])
