"""The checks of `make gpu-check` and of `doctor` on the CUDA branch, with the real Triton kernels interpreted."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch.nn.attention import current_flash_attention_impl

from benchmarks.agreement import largest_error
from benchmarks.gpu_check import on_policy, training
from benchmarks.gpu_check.__main__ import CHECKS
from megatron_rl.device import select_device
from megatron_rl.doctor import parity
from megatron_rl.kernels.layer_passes import LayerPasses
from megatron_rl.kernels.sets import choose_kernels
from tests.support.models import make_samples
from tests.support.pretend_gpu.launch import on_pretend_gpus

# CI runs that check in fp32 on four ranks, in test_true_on_policy.py.
MARKS = {(on_policy.true_on_policy, "float32"): pytest.mark.large}
CASES = [
    pytest.param(check, dtype, limit, id=f"{check.__name__}-{dtype}", marks=MARKS.get((check, dtype), ()))
    for check, limits in CHECKS.items()
    for dtype, limit in limits.items()
    if check is not training.transformer_engine  # it has no CPU form
]


@pytest.mark.parametrize(("check", "dtype", "limit"), CASES)
def test_each_check_passes(check, dtype, limit):
    [(error, ran)] = on_pretend_gpus(1, lambda gpu: (check("cuda", dtype), gpu.ran))
    assert error <= limit
    if check is training.replay:
        wanted = {f"_{name}" for name in (*LayerPasses._fields, "moments", "softmax_gradient", "grouped_mm")}
        wanted -= {"_swiglu", "_swiglu_gradient"}  # the kernels of `activate` compute these too
        in_bf16 = {"addmm", "_flash_attention_forward", "_flash_attention_backward"}
        assert set(ran) == wanted | (in_bf16 if dtype == "bfloat16" else set())


def test_an_fp32_router_is_not_rounded_where_transformer_engine_is_installed(tmp_path):
    def in_tf32(left, right, out_dtype=None, layout="TN", **unused):
        """Transformer Engine's product, whose fp32 operands keep 10 bits of their fractions."""
        bits = (one.detach().float().contiguous().view(torch.int32) for one in (left, right))
        left, right = (((one + 0x1000) & ~0x1FFF).view(torch.float32) for one in bits)
        return [(right.T if layout[1] == "T" else right) @ (left.T if layout[0] == "T" else left)]

    def run(gpu):
        sys.modules["megatron.core.transformer.moe.moe_utils"].te_general_gemm = in_tf32
        return parity.Probe(tmp_path).error(parity.worker_configs(tmp_path, [])["float32"])[0]

    assert on_pretend_gpus(1, run)[0] <= parity.TOLERANCES["float32"]


def test_a_callers_autocast_leaves_an_fp32_gradient_alone(tiny):
    """The pretend GPU's operators obey the CPU's autocast, so here that follows the GPU's."""
    path, samples = tiny("moe"), make_samples()

    def run(gpu):
        autocast = torch.autocast
        with (
            autocast("cpu", torch.bfloat16),
            mock.patch.object(torch, "autocast", lambda device, **options: autocast("cpu", **options)),
        ):
            return training.worker_gradient(path, samples, "cuda", "float32")

    assert largest_error(on_pretend_gpus(1, run)[0], training.reference_gradient(path, samples))[0] < 1e-4


def install_flash_attention_3(operators):
    """A stand-in with the operators that torch looks for. They do not run."""
    sys.modules["flash_attn_interface"] = package = ModuleType("flash_attn_interface")
    package.__spec__ = ModuleSpec(package.__name__, None)
    for name in operators:
        torch.library.define(f"flash_attn_3::{name}", "() -> ()")


@pytest.mark.parametrize(("installed", "major", "wanted"), [(True, 9, "FA3"), (True, 10, None), (False, 9, None)])
def test_flash_attention_3_is_used_on_hopper_where_it_is_installed(installed, major, wanted):
    def run(gpu):
        if installed:
            install_flash_attention_3(["fwd", "bwd"])
        with mock.patch.object(torch.cuda, "get_device_capability", return_value=(major, 0)):
            choose_kernels(select_device("cuda").place)
            choose_kernels(select_device("cuda").place)
        return current_flash_attention_impl()

    assert on_pretend_gpus(1, run) == [wanted]


def test_an_unusable_flash_attention_3_is_named():
    with pytest.raises(AssertionError, match=r"InputError: FlashAttention-3 is installed, but .*pip uninstall"):
        on_pretend_gpus(1, lambda gpu: (install_flash_attention_3([]), choose_kernels(select_device("cuda").place)))
