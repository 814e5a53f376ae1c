
import torch

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights


def test_a_copied_snapshot_can_be_written_while_the_worker_trains(tiny, tmp_path):
    options = config(tiny("qwen3"), optimizer={"lr": 1e-2}, parallel={"dp": 2})

    def run():
        with MegatronWorker(options) as worker:
            worker.train_step(make_samples(), GRPOLoss())
            worker.save_checkpoint(tmp_path / "saved", user_state="mine", wait=False)
            worker.train_step(make_samples(1), GRPOLoss())
            worker.wait_for_checkpoint()
            wanted = weights(worker)
            assert worker.load_checkpoint(tmp_path / "saved") == "mine"
            worker.train_step(make_samples(1), GRPOLoss())
            torch.testing.assert_close(weights(worker), wanted, rtol=0, atol=0)
            return worker.weight_version

    assert on_ranks(2, run, deadline=120) == [2, 2]
