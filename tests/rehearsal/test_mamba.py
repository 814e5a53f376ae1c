"""Mamba-2's recurrence on CUDA. flash-linear-attention's kernels are the real ones, in Triton's interpreter."""

import pytest
import torch

from megatron_rl.device import select_device
from megatron_rl.kernels.sets import choose_kernels
from megatron_rl.kernels.state_space import FlashPasses
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.state_space import state_space_error

PUBLISHED = {"heads": 2, "groups": 1, "state_size": 128, "width": 80}  # a state of Nemotron Nano 2


def measure(dtype, changes, **sizes):
    """Return the error, and whether flash-linear-attention ran. The host may wait only to read the results."""

    def run(gpu):
        kernels = choose_kernels(select_device("cuda").place)._replace(**changes)
        error = state_space_error(kernels, dtype, "cuda", **sizes)
        return error, set(gpu.ran), [where for where, _ in gpu.waits if not where.startswith("support/")]

    error, ran, waits = on_pretend_gpus(1, run)[0]
    print(error)
    assert waits == []
    return error, "chunk_bwd_kernel_dqkwg" in ran


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)], ids=str)
def test_it_uses_fla_except_in_fp32(dtype, limit):
    error, used_fla = measure(dtype, {}, heads=2, groups=1)
    assert error < limit
    assert used_fla == (dtype == torch.bfloat16)


@pytest.mark.large
@pytest.mark.parametrize("sizes", [{}, PUBLISHED], ids=["small", "published"])
def test_fla_gives_the_exact_gradients_where_nothing_rounds(sizes):
    """The interpreter has no TF32."""
    error, used_fla = measure(torch.float32, {"state_space": FlashPasses.apply}, **sizes)
    assert error < 1e-5
    assert used_fla
