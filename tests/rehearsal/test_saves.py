"""A background save copies from the GPU before it returns, and takes none of its memory."""

import threading
from unittest import mock

import torch

from megatron_rl import MegatronWorker, WorkerConfig
from megatron_rl.checkpoint import folder as staged
from megatron_rl.losses import SFTLoss
from tests.support.models import make_samples
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.workers import weights


def test_the_writer_gets_host_memory_alone_and_writes_while_the_worker_is_offloaded(tiny, tmp_path):
    options = WorkerConfig(
        model={"path": tiny("llama", num_hidden_layers=1)}, optimizer={"lr": 0.01}, parallel={"dp": 2}, device="cuda"
    )

    def run(gpu):
        real, offloaded, devices = staged.write_chunks, threading.Event(), set()

        def write_chunks(file, boxes):
            devices.update(box.data.device.type for box in boxes)
            assert offloaded.wait(100)
            return real(file, boxes)

        with MegatronWorker(options) as worker, mock.patch.object(staged, "write_chunks", write_chunks):
            worker.train_step(make_samples()[:2], SFTLoss())
            saved, before = weights(worker), gpu.memory.allocated
            worker.save_checkpoint(tmp_path / "saved", wait=False)
            assert gpu.memory.allocated <= before
            worker.train_step(make_samples()[:2], SFTLoss())
            worker.offload_to_cpu()
            offloaded.set()
            worker.wait_for_checkpoint()
            worker.reload_to_gpu()
            worker.load_checkpoint(tmp_path / "saved")
            assert all(torch.equal(loaded, saved[name]) for name, loaded in weights(worker).items())
        return devices

    assert on_pretend_gpus(2, run) == [{"cpu"}] * 2
