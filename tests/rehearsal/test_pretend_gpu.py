"""The pretend GPU refuses what a real one refuses, and the rehearsal fails on faults that the CPU cannot show."""

import inspect
import pickle
import pkgutil
import re
import textwrap

import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu_check import learning, training
from megatron_rl.device import select_device
from megatron_rl.kernels.sets import choose_kernels
from tests.support.pretend_gpu import GpuError, rules
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.ranks import on_ranks


def use_freed_memory(x):
    x.untyped_storage().resize_(0)
    return x + 1


class HostZerosInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad + torch.zeros(grad.shape))


def flash_in_fp32(x):
    edges = x[0, :2].int()
    rules.aten._flash_attention_forward(*[x[:, None]] * 3, edges, edges, 8, 8, 0.0, True, False, scale=1.0)


MISTAKES = {
    "mixed": (lambda x: x + torch.ones(8), "mixes"),
    "mixed-in-backward": (lambda x: HostZerosInBackward.apply(x.requires_grad_()).sum().backward(), "mixes"),
    "host-index": (lambda x: x.index_select(0, torch.tensor([0])), "mixes"),
    "host-indexed-by-gpu": (lambda x: torch.ones(8)[x[0].long()], "mixes"),
    "host-generator": (lambda x: torch.multinomial(x, 1, generator=torch.Generator()), "host's generator"),
    "numpy": (lambda x: x.numpy(), "no NumPy form"),
    "pickle": (pickle.dumps, "was pickled"),
    "nccl-host": (lambda x: dist.all_reduce(x.cpu()), "got a host tensor"),
    "nccl-int16": (lambda x: dist.all_reduce(x.short()), "NCCL has no"),
    "nccl-strided": (lambda x: dist.all_reduce(x[:, 0]), "strides"),
    "gloo-gpu": (lambda x: dist.all_reduce(x, group=dist.new_group(backend="gloo")), "gloo's"),
    "freed": (use_freed_memory, "given back"),
    "early-read": (lambda x: x.to("cpu", non_blocking=True).sum(), "before any wait"),
    "flash-fp32": (flash_in_fp32, "needs bf16"),
    "triton-host": (
        lambda x: choose_kernels(select_device("cuda").place).layers.swiglu(x, torch.ones(8)),
        "host tensor as weights",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused(name):
    mistake, message = MISTAKES[name]

    def run(gpu):
        try:
            mistake(torch.ones(8, 8, device="cuda"))
        except GpuError as error:
            return str(error)

    assert message in on_pretend_gpus(1, run)[0]


def test_memory_and_waits_are_counted_and_unwritten_memory_is_not_zero():
    def run(gpu):
        fresh = torch.empty(100, device="cuda")
        sizes = [gpu.memory.allocated]
        unwritten = bool(fresh.isnan().all())
        del fresh
        return [*sizes, gpu.memory.allocated], unwritten, [cause for _, cause in gpu.waits]

    assert on_pretend_gpus(1, run) == [([400, 0], True, ["_local_scalar_dense"])]


def cut_out(function, fragment):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(fragment) == 1
    exec(source.replace(fragment, ""), function.__globals__, made := {})
    function.__code__ = made[function.__name__].__code__


@pytest.mark.parametrize(
    ("function", "fragment", "check", "message"),
    [
        (
            "model.experts:GroupedExperts.forward",
            ".to(tokens.device, non_blocking=True)",
            training.replay,
            "_grouped_mm.default mixes the GPU's tensors with host tensors",
        ),
        (
            "model.routing:Routing.counts",
            ", device=self._mismatches.device",
            training.replay,
            "allreduce_ got a host tensor",
        ),
        (
            "step.scoring:compute_scores",
            "model.device.synchronize()",
            learning.rl,
            "non-blocking copy to the host before any wait",
        ),
    ],
    ids=["experts-ends-on-the-host", "host-tensor-on-nccl", "no-wait-for-a-copy"],
)
def test_a_planted_fault_fails_the_rehearsal_and_not_the_cpu(function, fragment, check, message):
    def plant():
        cut_out(pkgutil.resolve_name(f"megatron_rl.{function}"), fragment)

    with pytest.raises(AssertionError, match=f"GpuError: .*{re.escape(message)}"):
        on_pretend_gpus(1, lambda gpu: (plant(), check("cuda", "bfloat16")))
    assert on_ranks(1, lambda: (plant(), check("cpu", "float32"))[1])[0] < 1e-4
