"""An engine and a sender that know nothing of SGLang get the weights through the same seam."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from megatron_rl import InputError, MegatronWorker, RolloutError
from megatron_rl.weights.sender import Report, WeightReceiver
from megatron_rl.weights.source import Delivery
from tests.support.ranks import on_ranks
from tests.support.workers import config


class FileSender:
    def __init__(self, file):
        self.file = file

    def send(self, source, connections, version):
        if self.file is None:
            raise RolloutError("nowhere to send")
        tensors, delivery = {}, Delivery(source.lane(by_stage=False), (0,), 20_000)
        for bucket in source.buckets(delivery, lambda size: torch.empty(size, dtype=torch.uint8), again=False):
            tensors |= {name: view.clone() for name, view in bucket.layout.views(bucket.buffer).items()}
        source.on_first_rank(lambda: save_file(tensors, self.file))
        return Report(urls=[self.file.name], sent_bytes=source.nbytes)


class FileEngine(WeightReceiver):
    def __init__(self, file):
        self.file, self.outcomes = file, []

    def begin_update(self, *, adapter_only):
        return FileSender(self.file)

    def end_update(self, outcome):
        self.outcomes.append(outcome)


def test_rank_0s_sender_runs_on_every_rank_and_each_engine_learns_the_outcome(tiny, tmp_path):
    path = tiny("llama")

    def run():
        engine = FileEngine(tmp_path / f"rank{dist.get_rank()}")
        with MegatronWorker(config(path, parallel={"tp": 2})) as worker:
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
