"""Who this process is among the ranks, and how the ranks agree. Nothing here knows Megatron or Ray."""

import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_rl import lockstep
from megatron_rl.errors import InputError, RolloutError, WorkerError

T = TypeVar("T")
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class ParallelInfo:
    """One rank's place on each axis."""

    rank: int
    world_size: int
    dp_rank: int
    dp_size: int
    tp_rank: int
    tp_size: int
    pp_rank: int
    pp_size: int
    cp_rank: int
    cp_size: int
    ep_rank: int
    ep_size: int

    @property
    def holds_output(self) -> bool:
        """Whether this is the one rank that reports for its DP rank: the first of its last pipeline stage."""
        return self.pp_rank == self.pp_size - 1 and self.tp_rank == 0 and self.cp_rank == 0


class _Control:
    group: dist.ProcessGroup | None = None


@contextmanager
def control_group(timeout: timedelta) -> Iterator[None]:
    """Send the ranks' messages to each other over gloo, for the length of a block. Entering it is a collective.

    On NCCL each message would make the host wait for the GPU, and a waiting rank would keep its GPU busy.
    """
    _Control.group = group = dist.new_group(backend="gloo", timeout=timeout)
    try:
        lockstep.start(broadcast(uuid.uuid4().hex))
        yield
    finally:
        _Control.group = None
        if group in dist.distributed_c10d._world.pg_map:  # the user may have destroyed all groups
            dist.destroy_process_group(group)


def control() -> dist.ProcessGroup | None:
    """Return the group for messages in host memory. Outside a worker, that is None for the default group."""
    return _Control.group


def gather(value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    if dist.get_world_size() == 1:
        return [value]
    lockstep.check()
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, control())
    return values


def broadcast(value: T) -> T:
    """Return rank 0's `value`."""
    if dist.get_world_size() == 1:
        return value
    lockstep.check()
    values = [value]
    dist.broadcast_object_list(values, 0, control())
    return values[0]


@contextmanager
def together() -> Iterator[None]:
    """If the block raises on any rank, raise on all, so that none is left waiting."""
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    kind = next((kind for kind in (InputError, RolloutError) if isinstance(failure, kind)), None)
    reports = gather(None if failure is None else (kind, f"{failure}", f"{failure!r}"))
    for rank, report in enumerate(reports):
        if report is not None:
            kind, message, description = report
            where = "" if all(other == report for other in reports) else f"rank {rank}: "
            raise (kind(where + message) if kind else _on_all_ranks(f"rank {rank}: {description}")) from failure


def _on_all_ranks(message: str) -> WorkerError:
    error = WorkerError(message)
    vars(error)["on_all_ranks"] = True
    return error


def on_first_rank(function: Callable[[], T]) -> T:
    """Call it on rank 0 alone, and give every rank its result or its error."""
    result: Any = None
    with together():
        if dist.get_rank() == 0:
            result = function()
    return broadcast(result)


def loopback_interface() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


@contextmanager
def environment(*, replace: bool = False, **values: str) -> Iterator[None]:
    """Set environment variables for the length of a block. Without `replace`, those that the user has set stay."""
    before = {name: os.environ.get(name) for name in values if replace or name not in os.environ}
    os.environ.update({name: values[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
