"""An engine whose sender writes the weights to a file. A sender is pickled, so its class must be importable."""

import torch
from safetensors.torch import save_file

from megatron_rl import RolloutError
from megatron_rl.weights.sender import Report, WeightReceiver
from megatron_rl.weights.source import Delivery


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
