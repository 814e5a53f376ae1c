"""Set up Megatron's parallel state.

Megatron keeps that state in globals, so the workers of one process share it and must have the same layout.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar

import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_rl.backend.world import joined_world, local_gloo
from megatron_rl.compat.megatron import destroy_parallel_state
from megatron_rl.compat.scope import megatron_scope
from megatron_rl.config import ParallelConfig
from megatron_rl.device import Device
from megatron_rl.errors import InputError
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.ranks import ParallelInfo

_AXES = {"tp", "pp", "vpp", "cp", "dp", "ep", "etp"}


class _Shared:
    users = 0
    layout: ClassVar[dict[str, object]] = {}
    cleanup = ExitStack()


@contextmanager
def joined(parallel: ParallelConfig, device: Device, kernels: KernelSet) -> Iterator[ParallelInfo]:
    layout = {**parallel.model_dump(include=_AXES), "device": device.place.type}
    if not _Shared.users:
        _Shared.cleanup, _Shared.layout = _initialize(parallel, device, kernels), layout
    elif layout != _Shared.layout:
        raise InputError(
            f"Another worker in this process has the layout {_Shared.layout}, and Megatron allows only one. "
            "Call its shutdown() first, or run each in a WorkerGroup."
        )
    _Shared.users += 1
    try:
        yield ParallelInfo(
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
            dp_rank=mpu.get_data_parallel_rank(),
            dp_size=parallel.dp,
            tp_rank=mpu.get_tensor_model_parallel_rank(),
            tp_size=parallel.tp,
            pp_rank=mpu.get_pipeline_model_parallel_rank(),
            pp_size=parallel.pp,
            cp_rank=mpu.get_context_parallel_rank(),
            cp_size=parallel.cp,
            ep_rank=mpu.get_expert_model_parallel_rank(),
            ep_size=parallel.ep,
        )
    finally:
        _Shared.users -= 1
        if not _Shared.users:
            _Shared.cleanup.close()


def _initialize(parallel: ParallelConfig, device: Device, kernels: KernelSet) -> ExitStack:
    if mpu.is_initialized():
        raise InputError("Megatron's parallel state is already set up. Leave that to the worker, or destroy it first.")
    with ExitStack() as cleanup, local_gloo(parallel), megatron_scope(device, kernels):
        cleanup.enter_context(joined_world(parallel, device))
        cleanup.callback(destroy_parallel_state)
        mpu.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tp,
            pipeline_model_parallel_size=parallel.pp,
            virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
            context_parallel_size=parallel.cp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=parallel.etp,
            distributed_timeout_minutes=parallel.timeout_minutes,
        )
        # Nothing here draws random numbers, but Megatron's layers insist on a seeded tracker.
        with device.seeded(0):
            model_parallel_cuda_manual_seed(0)
        return cleanup.pop_all()
