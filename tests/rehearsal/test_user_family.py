"""The comparison of a user's family with transformers, on the CUDA branch."""

from megatron_rl import MegatronWorker, WorkerConfig
from megatron_rl.bridges import register_family
from megatron_rl.bridges.qwen_moe import Qwen3MoE
from tests.support.pretend_gpu.launch import on_pretend_gpus


def test_a_right_family_loads(tiny):
    options = WorkerConfig(model={"path": tiny("moe", num_hidden_layers=1)}, parallel={"tp": 2, "ep": 2}, device="cuda")

    def run(gpu):
        register_family(type("Mine", (Qwen3MoE,), {}))
        with MegatronWorker(options) as worker:
            return worker.weight_version

    assert on_pretend_gpus(2, run) == [0, 0]
