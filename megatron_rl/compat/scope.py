"""The patches that are in place during a call into Megatron, and at no other time."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from megatron_rl.compat.cpu import megatron_on_cpu
from megatron_rl.compat.linear import without_apex
from megatron_rl.compat.megatron import without_known_warnings
from megatron_rl.compat.moe import mended_moe
from megatron_rl.device import Device
from megatron_rl.kernels.sets import KernelSet


@contextmanager
def megatron_scope(device: Device, kernels: KernelSet) -> Iterator[None]:
    with (
        without_known_warnings(),
        mended_moe(kernels),
        without_apex(kernels),
        megatron_on_cpu() if device.place.type == "cpu" else nullcontext(),
    ):
        yield
