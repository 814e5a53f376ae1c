"""Join the ranks in torch's default process group, which workers share. Only what was made here is destroyed."""

import atexit
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_rl.config import ParallelConfig
from megatron_rl.device import Device
from megatron_rl.errors import InputError
from megatron_rl.ranks import LOOPBACK, control_group, environment, loopback_interface


class _Shared:
    users = 0
    made_default_group = False
    device = ""
    cleanup = ExitStack()


@contextmanager
def joined_world(parallel: ParallelConfig, device: Device) -> Iterator[None]:
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"]) if launched else 1
    if ranks != parallel.world_size:
        raise InputError(
            f"parallel needs tp={parallel.tp} x pp={parallel.pp} x cp={parallel.cp} x dp={parallel.dp} = "
            f"{parallel.world_size} ranks, but there are {ranks}. Use WorkerGroup, or torchrun with that many."
        )
    if not _Shared.users:
        rank = int(os.environ["RANK"]) if launched else 0
        _Shared.cleanup, _Shared.device = _initialize(parallel, device, rank), device.place.type
    elif device.place.type != _Shared.device:
        raise InputError(
            f"Another worker in this process has device={_Shared.device!r}, and the two would share a process group. "
            "Call its shutdown() first, or run each in a WorkerGroup."
        )
    _Shared.users += 1
    try:
        yield
    finally:
        _Shared.users -= 1
        if not _Shared.users:
            _Shared.cleanup.close()


def local_gloo(parallel: ParallelConfig) -> AbstractContextManager[None]:
    """If all ranks are on one machine, the gloo groups that are made in this block stay on loopback."""
    one_machine = parallel.world_size == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return environment(**{"GLOO_SOCKET_IFNAME": loopback_interface()} if one_machine else {})


def _initialize(parallel: ParallelConfig, device: Device, rank: int) -> ExitStack:
    ranks, timeout = parallel.world_size, timedelta(minutes=parallel.timeout_minutes)
    if device.place.type == "cuda":
        torch.cuda.set_device(device.place)
    with ExitStack() as cleanup, local_gloo(parallel):
        if not dist.is_initialized():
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
