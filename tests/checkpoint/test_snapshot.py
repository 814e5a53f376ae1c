import threading

import torch
import torch.distributed as dist

from megatron_rl import MegatronWorker
from megatron_rl.checkpoint.snapshot import write
from megatron_rl.losses import GRPOLoss
from megatron_rl.step.checkpoints import Progress
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights


def test_a_copied_snapshot_can_be_written_while_the_worker_trains(tiny, tmp_path):
    """The two ranks start the write and the step in opposite orders, which one process group would mix up."""
    options = config(tiny("qwen3"), optimizer={"lr": 1e-2}, parallel={"dp": 2})

    def run():
        with MegatronWorker(options) as worker:
            worker.train_step(make_samples(), GRPOLoss())
            taken = worker._training.models.contents.snapshot(Progress(1, 1), "mine")
            taken = taken._replace(chunks=[box._replace(data=box.data.clone()) for box in taken.chunks])
            writer = threading.Thread(target=write, args=(taken, tmp_path / "saved"))
            if dist.get_rank() == 0:
                writer.start()
            worker.train_step(make_samples(1), GRPOLoss())
            if dist.get_rank() == 1:
                writer.start()
            writer.join()
            wanted = weights(worker)
            assert worker.load_checkpoint(tmp_path / "saved") == "mine"
            worker.train_step(make_samples(1), GRPOLoss())
            torch.testing.assert_close(weights(worker), wanted, rtol=0, atol=0)
            return worker.weight_version

    assert on_ranks(2, run, deadline=120) == [2, 2]
