"""Local shares in verl's padded layout, with the batch on the GPU and a pretend NCCL as the default group."""

import torch

from megatron_rl import MegatronWorker, Sample, WorkerConfig
from tests.support import reference
from tests.support.padded import verl_batch
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.routes import routed_distribution


def test_a_padded_share_comes_from_the_gpu_and_its_results_go_back(tiny):
    path, (samples, batch) = tiny("moe"), verl_batch()

    def run(gpu):
        options = WorkerConfig(model={"path": path}, parallel={"pp": 2}, device="cuda")
        with MegatronWorker(options, inputs="local") as worker:
            own = {name: values[:3].cuda() for name, values in batch.items() if name != "uid"}
            own["advantages"] = own["advantages"].bfloat16()
            logprobs = worker.compute_logps(Sample.from_padded(**own))
            padded = Sample.to_padded(logprobs, own["attention_mask"], own["response_mask"])
            return padded.device.type, padded.cpu()

    model = reference.load(path).requires_grad_(False)
    wanted = torch.cat([reference.chosen(routed_distribution(model, s), s)[s.trained] for s in samples[:3]])
    for device, padded in on_pretend_gpus(2, run):
        assert device == "cuda"
        torch.testing.assert_close(padded[batch["response_mask"][:3] > 0], wanted, rtol=0.02, atol=0)
