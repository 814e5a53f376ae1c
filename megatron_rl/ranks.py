"""Who this process is among the ranks, and how the ranks agree. Nothing here knows Megatron or Ray."""

import os
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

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
    for_saving: dist.ProcessGroup | None = None
    of_peers: ClassVar[dict[str, dist.ProcessGroup]] = {}  # by layout, since these may outlast a worker
    interface: ClassVar[dict[str, str]] = {}  # as it was for the groups above
    timeout: timedelta | None = None


@contextmanager
def control_group(timeout: timedelta) -> Iterator[None]:
    """Send the ranks' messages to each other over gloo, for the length of a block. Entering it is a collective.

    On NCCL each message would make the host wait for the GPU, and a waiting rank would keep its GPU busy.
    """
    _Control.group, _Control.timeout = dist.new_group(backend="gloo", timeout=timeout), timeout
    _Control.interface = {name: value for name, value in os.environ.items() if name == "GLOO_SOCKET_IFNAME"}
    try:
        renew_saving_group()
        lockstep.start(broadcast(uuid.uuid4().hex))
        yield
    finally:
        for group in (_Control.group, _Control.for_saving, *_Control.of_peers.values()):
            if group in dist.distributed_c10d._world.pg_map:  # the user may have destroyed all groups
                dist.destroy_process_group(group)
        _Control.group = _Control.for_saving = None
        _Control.of_peers.clear()


def saving_group() -> dist.ProcessGroup:
    """Return a second gloo group, for the thread that writes a checkpoint."""
    assert _Control.for_saving is not None
    return _Control.for_saving


def renew_saving_group() -> None:
    """A collective."""
    if _Control.for_saving is not None:
        dist.destroy_process_group(_Control.for_saving)
    with environment(_Control.interface):
        _Control.for_saving = dist.new_group(backend="gloo", timeout=_Control.timeout)
    lockstep.leave_out(saving_group())


def peer_group(peers: list[list[int]]) -> dist.ProcessGroup:
    """Return a gloo group of this rank's peers, given every DP rank's. The first call is a collective."""
    if (layout := repr(peers)) not in _Control.of_peers:
        with environment(_Control.interface):
            _Control.of_peers[layout], _ = dist.new_subgroups_by_enumeration(peers, _Control.timeout, "gloo")
    return _Control.of_peers[layout]


def gather(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return every rank's `value`, in rank order. A `group` of all the ranks takes the control group's place."""
    if dist.get_world_size() == 1:
        return [value]
    lockstep.check(group)
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group or _Control.group)
    return values


def gather_on_first_rank(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Like `gather` on rank 0. The others get an empty list."""
    if dist.get_world_size() == 1:
        return [value]
    lockstep.check(group)
    values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    dist.gather_object(value, values or None, 0, group or _Control.group)
    return values


def broadcast(value: T, group: dist.ProcessGroup | None = None, source: int = 0) -> T:
    """Return the `value` of rank `source`."""
    if dist.get_world_size() == 1:
        return value
    lockstep.check(group)
    values = [value]
    dist.broadcast_object_list(values, source, group or _Control.group)
    return values[0]


def send(value: Any, rank: int) -> None:
    """Send to one rank, which calls `receive`. Wrap both in `lockstep.watched(sends=True)`."""
    dist.send_object_list([value], rank, _Control.group)


def receive(rank: int) -> Any:
    values = [None]
    dist.recv_object_list(values, rank, _Control.group)
    return values[0]


@contextmanager
def together(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """If the block raises on any rank, raise on all, so that none is left waiting."""
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    kind = next((kind for kind in (InputError, RolloutError) if isinstance(failure, kind)), None)
    reports = gather(None if failure is None else (kind, f"{failure}", f"{failure!r}"), group)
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
def environment(forced: Mapping[str, str] = {}, /, **defaults: str) -> Iterator[None]:
    """Set environment variables for the length of a block. Of the `defaults`, those that the user has set stay."""
    values = {name: value for name, value in defaults.items() if name not in os.environ} | dict(forced)
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
