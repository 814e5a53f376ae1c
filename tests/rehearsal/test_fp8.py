"""The FP8 stage on the GPU: its bytes, its memory, and that the host waits only for a copy to its own memory."""

import pytest
import torch

from megatron_rl.weights import fp8
from tests.support.fp8 import assert_same_bytes, bucket_of, by_transformers, new_bucket
from tests.support.pretend_gpu.launch import on_pretend_gpus


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_a_bucket_of_experts_is_quantized_in_bounded_memory_without_a_wait(target):
    torch.manual_seed(0)
    shapes = [(128, 256), (128, 256), (256, 128)] * 16
    given = {f"m{at}.weight": torch.randn(shape).bfloat16() for at, shape in enumerate(shapes)}

    def run(gpu):
        fp8._CHUNK = 2 * 128 * 256  # the rank is a process of its own
        bucket = bucket_of(given, "cuda")
        gpu.waits.clear()
        gpu.memory.peak = before = gpu.memory.allocated
        result = fp8.FP8Weights(names=frozenset(given))(bucket, lambda layout: new_bucket(layout, target))
        assert len(gpu.waits) == (target == "cpu")
        assert gpu.memory.peak - before <= result.layout.nbytes + 7 * fp8._CHUNK  # a chunk in bf16 and in fp32
        assert_same_bytes(result.layout.views(result.buffer.cpu()), by_transformers(given))

    on_pretend_gpus(1, run)
