"""True On-Policy mode on the CUDA branch. `test_checks.py` compares one rank with the embedded engine."""

import pytest
import torch
import torch.distributed as dist

from benchmarks.agreement import largest_error
from benchmarks.gpu_check import exact_kernels, on_policy, speed, training
from benchmarks.gpu_check.__main__ import KERNEL, MODEL
from benchmarks.systems.base import Setup
from megatron_rl.config import ParallelConfig
from megatron_rl.kernels.exact.choice import choose_exact_kernels
from megatron_rl.kernels.exact.interface import Split
from tests.support.models import save_model
from tests.support.pretend_gpu.launch import on_pretend_gpus


def waits_in_exact_kernels(gpu):
    return [where for where, _ in gpu.waits if where.startswith(("exact/", "ordered/"))]


@pytest.mark.parametrize(
    ("backend", "parallel", "dtype"),
    [
        ("megatron", {"tp": 4, "ep": 2}, "float32"),  # in so small a model, bf16 could round another order away
        pytest.param("megatron", {"tp": 2, "cp": 2, "ep": 4}, "bfloat16", marks=pytest.mark.large),
        pytest.param("megatron", {"dp": 2, "pp": 2, "ep": 2}, "bfloat16", marks=pytest.mark.large),
        pytest.param("megatron", {"tp": 2, "cp": 2}, "float32", marks=pytest.mark.large),
        pytest.param("fsdp", {"dp": 2}, "float32", marks=pytest.mark.large),
    ],
    ids=str,
)
def test_ranks_have_the_engines_logprobs_and_the_right_gradient_and_no_kernel_waits(tmp_path, backend, parallel, dtype):
    path, layout = (
        save_model(tmp_path, "moe-mixed", **on_policy.DENSE_THEN_MOE),
        {"backend": backend, "parallel": parallel},
    )
    [samples] = on_pretend_gpus(1, lambda gpu: on_policy.rollout(path, "cuda", dtype))
    if dtype == "float32":  # only fp32 can be held to the routes that transformers takes
        samples = [sample.replace(routed_experts=None) for sample in samples]

    def run(gpu):
        unequal = on_policy.count_unequal(path, samples, "cuda", dtype, **layout)
        gradient = training.worker_gradient(path, samples, "cuda", dtype, packing={}, true_on_policy=True, **layout)
        return unequal, gradient, gpu.ran, waits_in_exact_kernels(gpu)

    wanted = training.reference_gradient(path, samples)
    for unequal, gradient, ran, waits in on_pretend_gpus(ParallelConfig(**parallel).world_size, run):
        assert (unequal, waits) == (0, [])
        assert largest_error(gradient, wanted)[0] <= MODEL[dtype]
        assert {"_product", "_attention", "_norm", "_rotate"} <= set(ran)
        assert not {"_norm_rope", "_activate", "_flash_attention_forward"} & set(ran)


def test_ranks_that_share_a_sum_get_the_bits_of_one_rank():
    """No rank count divides the rows, and the last rank has no part of the vocabulary."""

    def run(gpu):
        kernels, random = choose_exact_kernels(torch.device("cuda")), exact_kernels.random_maker("cuda", "float32")
        rows, weights, bias, logits = random(7, 64), random(2, 5, 64), random(5), random(3, 50)
        ends = torch.tensor([2, 7], dtype=torch.int32, device="cuda")

        def results(group, inner, columns):
            return [
                kernels.linear(rows[:, inner], weights[0, :, inner], bias, split=Split(group)),
                kernels.grouped_linear(rows[:, inner], weights[..., inner], ends, split=Split(group)),
                *kernels.log_norm(logits[:, columns], group),
            ]

        alone, equal = results(None, slice(None), slice(None)), []
        for group in (dist.new_subgroups(2)[0], dist.group.WORLD):
            rank, width, edges = group.rank(), 64 // group.size(), [*(0, 9, 10)[: group.size() - 1], 50, 50]
            shared = results(group, slice(rank * width, (rank + 1) * width), slice(*edges[rank : rank + 2]))
            equal += map(torch.equal, shared, alone)
        return equal, waits_in_exact_kernels(gpu)

    assert on_pretend_gpus(4, run) == [([True] * 8, [])] * 4


@pytest.mark.large
def test_the_rows_of_gpu_check_for_real_sizes_run_at_a_tiny_size(tmp_path):
    def run(gpu):
        speed.save_model("moe", str(tmp_path), "cuda", "bfloat16", tiny=True)
        measured = on_policy.measure(Setup(str(tmp_path), "cuda", "bfloat16", 4096), tiny=True, mode=True)
        return exact_kernels.check_device("cuda", "bfloat16", tiny=True), measured

    [(findings, measured)] = on_pretend_gpus(1, run)
    assert all(not one.unequal and one.error <= KERNEL["bfloat16"] for one in findings.values())
    assert measured[:2] == (0, 8)
