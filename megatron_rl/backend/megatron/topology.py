"""Join the ranks and set up Megatron's parallel state. Only what was made here is ever destroyed.

Megatron keeps that state in globals, so the workers of one process share it and must have the same layout.
"""

import atexit
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import ClassVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_rl.compat.megatron import destroy_parallel_state
from megatron_rl.compat.scope import megatron_scope
from megatron_rl.config import ParallelConfig
from megatron_rl.device import Device
from megatron_rl.errors import InputError
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.ranks import LOOPBACK, ParallelInfo, control_group, environment, loopback_interface

_AXES = {"tp", "pp", "vpp", "cp", "dp", "ep", "etp"}


class _Shared:
    users = 0
    made_default_group = False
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
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"]) if launched else 1
    if ranks != parallel.world_size:
        raise InputError(
            f"parallel needs tp={parallel.tp} x pp={parallel.pp} x cp={parallel.cp} x dp={parallel.dp} = "
            f"{parallel.world_size} ranks, but there are {ranks}. Use WorkerGroup, or torchrun with that many."
        )
    if mpu.is_initialized():
        raise InputError("Megatron's parallel state is already set up. Leave that to the worker, or destroy it first.")
    if device.place.type == "cuda":
        torch.cuda.set_device(device.place)
    one_machine = ranks == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    interface = {"GLOO_SOCKET_IFNAME": loopback_interface()} if one_machine else {}
    with ExitStack() as cleanup, environment(**interface), megatron_scope(device, kernels):
        timeout = timedelta(minutes=parallel.timeout_minutes)
        if not dist.is_initialized():
            rank = int(os.environ["RANK"]) if launched else 0
            store = _local_store(rank, ranks, timeout)
            dist.init_process_group(device.collectives, store=store, rank=rank, world_size=ranks, timeout=timeout)
            # A later worker could not make this group again: it would read stale addresses from the launcher's store.
            _Shared.made_default_group = ranks > 1
            if ranks == 1:
                cleanup.callback(_destroy_default_group)
        if _Shared.made_default_group:
            atexit.unregister(_destroy_default_group)  # it would block in a rank that has failed alone
            cleanup.callback(atexit.register, _destroy_default_group)
        cleanup.enter_context(control_group(timeout))
        # A weight sync sends messages between some ranks, which NCCL allows only after a collective of all of them.
        dist.all_reduce(torch.zeros(1, device=device.place))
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


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _local_store(rank: int, ranks: int, timeout: timedelta) -> dist.Store | None:
    """Return None to meet where the launcher says. A store that torch makes itself listens on every interface."""
    if ranks == 1:
        return dist.HashStore()
    if os.getenv("MASTER_ADDR") not in (LOOPBACK, "localhost") or os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    port = int(os.environ["MASTER_PORT"])
    descriptor = socket.create_server((LOOPBACK, port)).detach() if rank == 0 else None
    return dist.TCPStore(LOOPBACK, port, ranks, rank == 0, timeout, master_listen_fd=descriptor)
