"""The library must not disturb other code in the user's process."""

import functools
import os
import subprocess
import sys

import torch

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support import reference
from tests.support.models import make_samples
from tests.support.workers import config


def test_importing_the_package_loads_no_heavy_dependency():
    code = (
        "import sys, megatron_rl, megatron_rl.losses, megatron_rl.rollout, torch;"
        "heavy = {'megatron', 'mbridge', 'ray', 'sglang', 'transformer_engine', 'transformers'};"
        "print(heavy & set(sys.modules), torch.distributed.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "set() False\n"


def test_a_live_worker_leaves_torch_and_transformers_as_they_were(tiny, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    path, samples = tiny("moe"), make_samples()
    wanted = reference.logprobs(reference.load(path), samples)

    def snapshot():
        functions = torch.Tensor.cuda, torch.Tensor.type, torch.Tensor.matmul, torch.empty, torch.cuda.current_device
        return *functions, torch.get_rng_state().tolist(), torch.get_num_threads(), os.getenv("GLOO_SOCKET_IFNAME")

    before = snapshot()
    with MegatronWorker(config(path, model={"recompute": "full"})) as worker:
        worker.train_step(samples, GRPOLoss(kl_coef=0.1))
        assert snapshot() == before
        with torch.device("meta"):
            assert torch.empty(1).is_meta
        torch.testing.assert_close(reference.logprobs(reference.load(path), samples), wanted, rtol=0, atol=0)
        compiled = []
        torch.compile(lambda x: x + 1, backend=lambda graph, _: compiled.append(graph) or graph)(torch.ones(1))
        assert compiled


def test_megatron_itself_is_stock_between_calls(tiny):
    with MegatronWorker(config(tiny("moe"))) as worker:
        worker.train_step(make_samples(), GRPOLoss())
        modules = [module for name, module in sys.modules.items() if name.startswith("megatron.")]
        for module in modules:  # one of Megatron's packages has a submodule named torch
            assert vars(module).get("torch", torch) is sys.modules.get(f"{module.__name__}.torch", torch)
        dispatcher = sys.modules["megatron.core.transformer.moe.token_dispatcher"]
        assert dispatcher.MoEAlltoAllTokenDispatcher.cuda_dtoh_stream is None
