"""After a call has failed, a rank enters no collective until it knows that every rank stopped at the same one.

A rank that fails leaves its position in the store of the default process group, which takes no collective. Before its
next one, it reads the others'. If one is missing or differs, it refuses to go on, for as long as that group lasts.
"""

import json
import time
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from megatron_rl.errors import InputError, LossError, RolloutError, WorkerError

# After one rank's failure, how long the others get to fail too.
_GRACE_SECONDS = 5.0
# The library's own errors are raised on every rank, so it pays to wait for the slowest.
_AGREED_GRACE_SECONDS = 20.0


class Position(NamedTuple):
    """Where a rank stopped.

    Attributes:
        agreed: Whether its error is of a kind that all ranks raise together.
        collectives: How many it has begun in each process group. None if it cannot go on whatever the others did.
    """

    agreed: bool
    collectives: dict[str, int] | None

    @property
    def grace_seconds(self) -> float:
        return 0 if self.collectives is None else _AGREED_GRACE_SECONDS if self.agreed else _GRACE_SECONDS


LOST = Position(False, None)


def are_in_step(positions: Sequence[Position]) -> bool:
    if any(position.collectives is None for position in positions):
        return False
    counts = {pair for position in positions for pair in (position.collectives or {}).items()}
    return all(position.agreed for position in positions) or len(counts) == len(dict(counts))


@dataclass
class _Failure:
    cause: str
    position: Position
    keys: list[str]  # each rank's, in the store


class _State:
    name = ""
    failures = 0
    recounts = 0
    counted_from: ClassVar[dict[str, int]] = {}
    left_out: ClassVar["weakref.WeakSet[dist.ProcessGroup]"] = weakref.WeakSet()
    unsettled: ClassVar["weakref.WeakKeyDictionary[dist.ProcessGroup, _Failure]"] = weakref.WeakKeyDictionary()


def start(name: str) -> None:
    """Every rank gives the same new name. A launcher's store may still hold the keys of an earlier attempt."""
    _State.name, _State.failures, _State.recounts = name, 0, 0
    _count_afresh()


@contextmanager
def watched(*, sends: bool = False) -> Iterator[None]:
    """Wrap work that has collectives. With `sends`, it also has sends, whose number differs by rank."""
    check()
    try:
        yield
    except BaseException as error:
        if dist.is_initialized() and dist.get_world_size() > 1 and _unsettled() is None and not _is_ours(error):
            _record(error, sends)
        raise
    finally:
        if sends:
            _count_afresh()


def leave_out(group: dist.ProcessGroup) -> None:
    """This group is another thread's. Its collectives go on at their own pace, whatever happens to the calls."""
    _State.left_out.add(group)


def check(group: dist.ProcessGroup | None = None) -> None:
    """Raise `WorkerError` if this rank's next collective, in `group`, might meet another one on its peers."""
    if group in _State.left_out or (failure := _unsettled()) is None:
        return
    if failure.position != LOST and _others_match(failure):
        _State.unsettled.clear()
        return
    if failure.position != LOST:
        failure.position = LOST
        _publish(failure)  # for a rank that fails later still
    raise WorkerError(
        f"rank {dist.get_rank()} failed with {failure.cause}, and the other ranks did not stop at the same place. "
        "Their collectives would no longer match, so start the job again."
    )


def position() -> Position:
    """Return where this rank stands after a failure."""
    failure = _unsettled()
    return failure.position if failure else Position(True, {})


def _unsettled() -> _Failure | None:
    return _State.unsettled.get(dist.group.WORLD) if dist.group.WORLD is not None else None


def _is_agreed(error: BaseException) -> bool:
    return isinstance(error, InputError | LossError | RolloutError) or getattr(error, "on_all_ranks", False)


def _is_ours(error: BaseException) -> bool:
    """The library raises these on all ranks. A user's code may raise one on a rank alone."""
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return _is_agreed(error) and all(name.partition(".")[0] in ("megatron_rl", "contextlib") for name in modules)


def _record(error: BaseException, sends: bool) -> None:
    agreed = _is_agreed(error)
    here = LOST if sends and not agreed else Position(agreed, _collectives())
    _State.failures += 1
    keys = [f"megatron_rl/{_State.name}/{_State.failures}/{rank}" for rank in range(dist.get_world_size())]
    failure = _Failure(f"{error!r:.200}", here, keys)
    _State.unsettled[c10d._get_default_group()] = failure
    _publish(failure)


def _collectives() -> dict[str, int]:
    counts = {name: count - _State.counted_from.get(name, 0) for name, count in _sequence_numbers().items()}
    return counts | {"recounts": _State.recounts}


def _count_afresh() -> None:
    _State.recounts, _State.counted_from = _State.recounts + 1, _sequence_numbers()


def _sequence_numbers() -> dict[str, int]:
    counts: dict[str, int] = {}
    group: Any
    for group in set(c10d._world.pg_map) - set(_State.left_out):
        with suppress(RuntimeError):  # gloo and NCCL count, and the worker's own groups are of no other backend
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def _publish(failure: _Failure) -> None:
    with suppress(dist.DistError):  # the rank that held the store has gone, or its file is on a full disk
        c10d._get_default_store().set(failure.keys[dist.get_rank()], json.dumps(failure.position))


def _others_match(failure: _Failure) -> bool:
    store, deadline = c10d._get_default_store(), time.monotonic() + failure.position.grace_seconds
    try:
        while not store.check(failure.keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return are_in_step([Position(*json.loads(value)) for value in store.multi_get(failure.keys)])
    except dist.DistError:
        return False
