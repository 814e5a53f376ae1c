"""An engine and a sender that know nothing of SGLang get the weights through the same seam."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, RolloutError
from megatron_rl.weights.sender import Report
from tests.support.ranks import on_ranks
from tests.support.senders import FileEngine
from tests.support.workers import config


def test_rank_0s_sender_runs_on_every_rank_and_each_engine_learns_the_outcome(tiny, tmp_path):
    path = tiny("llama")
    options = config(path, parallel={"tp": 2})

    def run():
        engine = FileEngine(tmp_path / f"rank{dist.get_rank()}")
        with MegatronWorker(options) as worker:
            sent = worker.update_weights(engine)["sync/bytes"]
            engine.file = None
            with pytest.raises(RolloutError, match="nowhere to send"):
                worker.update_weights(engine)
            worker.offload_to_cpu()
            with pytest.raises(InputError, match="offloaded"):
                worker.update_weights(engine)
        return sent, engine.outcomes[0].urls, list(map(type, engine.outcomes))

    stored = load_file(f"{path}/model.safetensors")
    size = sum(tensor.nbytes for tensor in stored.values())
    for sent, urls, outcomes in on_ranks(2, run):
        assert size <= sent < 1.5 * size  # with the vocabulary's padding
        assert (urls, outcomes) == (["rank0"], [Report, RolloutError, InputError])
    torch.testing.assert_close(load_file(tmp_path / "rank0"), stored, rtol=0, atol=0)
