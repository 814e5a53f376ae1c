"""After a failure without Ray, the ranks go on only if they all stopped at the same collective."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_rl import InputError, MegatronWorker, WorkerError, dispatch_collect, lockstep
from megatron_rl.losses import GRPOLoss
from tests.support import reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import PROBE_LR, config, step_gradient, weights

SAMPLES = make_samples()


class Picky(MegatronWorker):
    @dispatch_collect("broadcast", "all")
    def refuse_on_rank_0(self):
        if self.parallel_info.rank == 0:
            raise InputError("Not here.")

    @dispatch_collect("broadcast", "all")
    def fail_after(self, collectives):
        for _ in range(collectives):
            dist.all_reduce(torch.ones(1), async_op=True)  # as on a GPU, the host does not wait
        raise MemoryError


def allocate(*_):
    torch.empty(2**50)


def fail_forward(worker):
    return worker.model_chunks[0].decoder.layers[-1].register_forward_pre_hook(allocate)


def export_fails(worker):
    with mock.patch.object(torch.Tensor, "new_empty", allocate):
        weights(worker)


def save(worker):
    worker.save_checkpoint(worker.config.model.path)  # a folder that exists is never written to


def optimizer_fails(worker):
    with mock.patch("megatron_rl.backend.megatron.optimizer.DistributedDataParallel", allocate):
        save(worker)


# What rank 0 calls, and what its peer calls.
LONE_FAILURES = {
    "train": (
        lambda w: (fail_forward(w), w.train_step(SAMPLES, GRPOLoss())),
        lambda w: w.train_step(SAMPLES, GRPOLoss()),
    ),
    "score": (lambda w: (fail_forward(w), w.compute_logps(SAMPLES)), lambda w: w.compute_logps(SAMPLES)),
    "export": (export_fails, lambda w: list(w.export_weights(bucket_bytes=1))),
    "first-save": (optimizer_fails, save),
    "own-input-error": (lambda w: w.refuse_on_rank_0(),) * 2,
    "another-collective": (lambda w: w.fail_after(0), lambda w: w.fail_after(1)),
}


@pytest.mark.parametrize("case", LONE_FAILURES)
def test_a_rank_that_failed_alone_refuses_every_call(tiny, case):
    options = config(tiny("llama"), parallel={"dp": 2})

    def run():
        lockstep._GRACE_SECONDS = lockstep._AGREED_GRACE_SECONDS = 30 if case == "another-collective" else 0.1
        worker = Picky(options)
        with pytest.raises((RuntimeError, InputError, MemoryError)):
            LONE_FAILURES[case][dist.get_rank()](worker)
        if dist.get_rank():
            time.sleep(600)
        retries = [lambda: worker.train_step(SAMPLES[:2], GRPOLoss()), worker.export_weights, worker.reload_to_gpu]
        for retry in (*retries, lambda: MegatronWorker(options)):
            with pytest.raises(WorkerError, match=r"rank 0 failed with .*start the job again"):
                retry()
        raise SystemExit("rank 0 refused them all")  # which also ends its waiting peer

    with pytest.raises(AssertionError, match="SystemExit: rank 0 refused them all"):
        on_ranks(2, run, deadline=120)


@pytest.mark.parametrize("overlap", [{}, {"overlap": True, "bucket_size": 2000}], ids=["plain", "overlap"])
@pytest.mark.parametrize("parallel", [{}, {"dp": 2, "ep": 2}], ids=["one-rank", "ep2"])
def test_ranks_that_all_ran_out_of_memory_can_save_and_train(tiny, tmp_path, parallel, overlap):
    optimizer = {"name": "sgd", "lr": PROBE_LR, "clip_grad": 0, **overlap}
    options = config(tiny("moe"), parallel=parallel, optimizer=optimizer)

    def run():
        with MegatronWorker(options) as worker:
            embedding = next(worker.model_chunks[0].parameters())
            for name, fail in {
                "forward": fail_forward,
                "backward": lambda _: embedding.register_hook(allocate),
            }.items():
                worker.forward_backward(SAMPLES, GRPOLoss())
                with fail(worker), pytest.raises(RuntimeError, match="allocate"):
                    worker.train_step(SAMPLES, GRPOLoss())
                worker.reload_to_gpu()
                worker.save_checkpoint(tmp_path / name)
            return step_gradient(worker, lambda: worker.train_step(SAMPLES, GRPOLoss()))[1]

    found = on_ranks(options.parallel.world_size, run, deadline=120)[0]
    reference.assert_close(found, reference.gradient(tiny("moe"), SAMPLES)[1])


def test_pipeline_stages_that_failed_in_a_pass_do_not_go_on(tiny):
    """torch does not count their sends, and one may be waiting to be taken for another."""
    options = config(tiny("llama"), parallel={"pp": 2})

    def run():
        worker = MegatronWorker(options)
        send = "megatron.core.pipeline_parallel.p2p_communication.P2PCommunicator._communicate_shapes"
        with mock.patch(send, allocate), pytest.raises(RuntimeError, match="allocate"):
            worker.compute_logps(SAMPLES)
        with pytest.raises(WorkerError, match="start the job again"):
            worker.compute_logps(SAMPLES)
        return True

    assert on_ranks(2, run, deadline=120) == [True, True]


def test_sends_of_earlier_calls_do_not_put_ranks_out_of_step(tiny):
    options = config(tiny("llama"), parallel={"pp": 3})

    def run():
        with Picky(options) as worker:
            worker.train_step(SAMPLES, GRPOLoss())  # the middle stage sends twice as often
            with pytest.raises(MemoryError):
                worker.fail_after(1)
            return len(worker.compute_logps(SAMPLES))

    assert on_ranks(3, run, deadline=120) == [len(SAMPLES)] * 3
