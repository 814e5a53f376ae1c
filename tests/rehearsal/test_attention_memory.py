"""With windows, sinks or wide heads, attention on the GPU takes linear memory and never makes the host wait."""

import pytest
import torch

from megatron_rl.kernels import tiled_attention, varlen_attention
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES
from tests.support.attention import fan, operands
from tests.support.pretend_gpu.launch import on_pretend_gpus


@pytest.mark.parametrize(
    ("dtype", "width", "window", "has_sinks"),
    [
        (torch.bfloat16, 64, 48, True),
        (torch.bfloat16, 64, None, True),
        (torch.bfloat16, 512, None, False),
        (torch.float32, 64, 48, False),
        (torch.float32, 64, None, True),
    ],
)
def test_memory_is_linear_in_the_tokens_and_the_host_never_waits(dtype, width, window, has_sinks):
    """The prompt and the number of responses both grow, so a copy of the prompt for each response would be seen."""

    def peak(gpu, prompt):
        # These bounds are small enough for both packs to reach them. The rank is a process of its own.
        tiled_attention.TILE_QUERIES, tiled_attention.TILE_KEYS, varlen_attention.MOST_KEYS = 64, 128, 256
        spans, keys = fan(prompt, prompt // 64, 64)
        *inputs, grad = operands(spans, keys, dtype, (width, width), "cuda")
        sinks = torch.zeros(6, device="cuda", requires_grad=True) if has_sinks else None
        gpu.waits.clear()
        gpu.memory.peak = before = gpu.memory.allocated
        options = {"window": window, "sinks": sinks, "passes": TORCH_LAYER_PASSES}
        varlen_attention.varlen_attention(*inputs, spans, 0.3, **options).backward(grad)
        assert not gpu.waits
        return gpu.memory.peak - before

    [(short, long)] = on_pretend_gpus(1, lambda gpu: (peak(gpu, 128), peak(gpu, 512)))
    assert short < long <= 4.1 * short
