"""Comparing, encoding and delivering deltas, on the CUDA branch."""

from pathlib import Path
from types import SimpleNamespace

import torch

from megatron_rl import MegatronWorker
from megatron_rl.compat.sglang.delta.encoding import SUFFIX, apply_delta, checksum
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout.sglang.changes import Changes
from megatron_rl.weights.baseline import Baseline
from megatron_rl.weights.connections import push
from megatron_rl.weights.fp8 import FP8Weights
from megatron_rl.weights.update import Request, SyncOptions
from tests.rehearsal.test_layouts import SAMPLES, on_cuda
from tests.rehearsal.test_shares import FACTS, Kept
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.servers import sharded_source


def test_each_rank_compares_on_its_gpu_with_few_waits_and_gets_the_deltas_of_its_own_experts(tiny):
    path = tiny("moe")

    def run(gpu):
        server = SimpleNamespace(url="beside", ranks=2, facts=FACTS | {"tp_size": 2, "ep_size": 2})
        request = Request(servers=[server], options=SyncOptions(bucket_bytes=4_000), model_folder=Path(path))
        with MegatronWorker(on_cuda(path, {"tp": 2, "ep": 2}, optimizer={"lr": 1e-5})) as worker:
            source, transport, baseline = sharded_source(worker), Kept(torch.device("cuda")), Baseline()
            stages = [FP8Weights(names=frozenset(name for name in source.shapes if ".experts." in name))]

            def received(source, stages=()):
                transport.kept = {}
                push(source, transport, request, again=False, stages=stages)
                return transport.kept

            Changes(source, baseline, stages, 1 << 20, None)
            old = received(source, stages)
            worker.train_step(SAMPLES, GRPOLoss())
            gpu.waits.clear()
            changes = Changes(source, baseline, stages, 1 << 20, set())
            waits = sum(gpu.waits.values())
            deltas, new = received(changes), received(source, stages)

        assert not any(copy.is_cuda for copy in baseline.buckets.values())
        assert {name.removesuffix(SUFFIX) for name in deltas} == new.keys() < changes.sizes.keys()
        assert sum(one.nbytes for one in deltas.values()) < 0.2 * sum(one.nbytes for one in new.values())
        assert any(not torch.equal(old[name].view(torch.uint8), new[name].view(torch.uint8)) for name in new)
        for name, tensor in deltas.items():
            if name in old:
                old[name] = tensor
            else:
                apply_delta(tensor, old[name.removesuffix(SUFFIX)])
        for name, tensor in old.items():
            assert torch.equal(tensor.view(torch.uint8), new[name].view(torch.uint8)), name
            assert checksum(tensor, 0, tensor.stride()) == changes.checksums[name]
        return waits, len(baseline.buckets)

    assert on_pretend_gpus(2, run) == [(4, 1)] * 2
