"""A routed weight update's gather and stages, on the CUDA branch."""

from pathlib import Path
from types import SimpleNamespace

import torch

from megatron_rl import MegatronWorker
from megatron_rl.weights.connections import push
from megatron_rl.weights.fp8 import FP8Weights
from megatron_rl.weights.transports.base import Transport
from megatron_rl.weights.update import Request, SyncOptions
from tests.rehearsal.test_layouts import on_cuda
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.servers import sharded_source
from tests.support.workers import weights

FACTS = {"tp_size": 4, "pp_size": 1, "ep_size": 4, "moe_dp_size": 1, "dwdp_size": 1, "init_expert_location": "trivial"}


class Kept(Transport):
    """Each rank keeps what the server's rank on its GPU would read."""

    by_stage = False

    def can_route(self, server):
        return True

    def needs(self, servers, senders):
        return enumerate(self.shares["beside"])

    def allocate(self, size):
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def begin(self, servers, request):
        pass

    def share(self, servers, bucket, failure):
        assert failure is None, failure
        assert bucket.buffer.is_cuda or not bucket.layout.entries
        self.kept |= {name: one.clone() for name, one in bucket.layout.views(bucket.buffer).items()}

    def send(self, servers, bucket):
        bucket.select(frozenset())  # as for a root of several shares
        return lambda: None

    def end(self, servers):
        pass


def test_each_rank_gathers_its_own_expert_on_its_gpu_and_quantizes_it(tiny):
    path = tiny("moe")

    def run(gpu):
        server = SimpleNamespace(url="beside", ranks=4, facts=FACTS)
        request = Request(servers=[server], options=SyncOptions(bucket_bytes=20_000), model_folder=Path(path))
        with MegatronWorker(on_cuda(path, {"tp": 2, "pp": 2, "ep": 2})) as worker:
            whole, source, transport = weights(worker), sharded_source(worker), Kept(torch.device("cuda"))
            own = {name for name in whole if ".experts." not in name or f".experts.{source.rank}." in name}
            transport.kept = {}
            traffic = push(source, transport, request, again=False)
            assert transport.kept.keys() == own
            assert all(torch.equal(transport.kept[name], whole[name]) for name in own)
            assert traffic.by_rank["beside"][source.rank] == sum(whole[name].nbytes for name in own)

            experts, transport.kept = frozenset(name for name in whole if ".experts." in name), {}
            traffic = push(source, transport, request, again=False, stages=[FP8Weights(names=experts)])
            assert transport.kept.keys() == own | {f"{name}_scale_inv" for name in own & experts}
            assert traffic.by_rank["beside"][source.rank] == sum(one.nbytes for one in transport.kept.values())
            for name in own & experts:
                restored = transport.kept[name].float() * transport.kept[f"{name}_scale_inv"]
                assert (restored - whole[name]).abs().max() <= whole[name].abs().max() / 16
            return len(own & experts)

    assert on_pretend_gpus(4, run) == [12] * 4
