"""The dispatch and collect modes. They are plain functions of a call and the layout, and start no collective."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError
from megatron_rl.losses.base import LossBase
from megatron_rl.packing.plan import ModelCosts, RankBatch, plan
from megatron_rl.ranks import ParallelInfo
from megatron_rl.sample import Sample

Inputs = Literal["global", "local"]


class Call(NamedTuple):
    """The arguments of one call, without `self`. Those that can be positional are in `args`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def with_first(self, value: Any) -> "Call":
        return self._replace(args=(value, *self.args[1:]))

    def map(self, change: Callable[[Any], Any]) -> "Call":
        return Call(tuple(map(change, self.args)), {name: change(value) for name, value in self.kwargs.items()})


@dataclass(frozen=True)
class World:
    """What a mode may know of the workers. Only `config` and `ranks` are public."""

    config: WorkerConfig
    ranks: Sequence[ParallelInfo]
    costs: ModelCosts
    inputs: Inputs = "global"

    def peers(self, dp_rank: int) -> list[int]:
        """Return the TP, PP and CP ranks that run one DP rank's samples."""
        return [info.rank for info in self.ranks if info.dp_rank == dp_rank]


Dispatch = Callable[[World, Call], Sequence[Call]]
Merge = Callable[[World, Sequence[Call], dict[int, Any]], Any]


class Collect(NamedTuple):
    merge: Merge
    sends: Callable[[ParallelInfo], bool]

    @property
    def is_per_sample(self) -> bool:
        return self.merge in (_in_input_order, _sample_lists)


DISPATCH_MODES: dict[str, Dispatch] = {}
COLLECT_MODES: dict[str, Collect] = {}


def register_dispatch(name: str, dispatch: Dispatch) -> None:
    """Add a mode: `dispatch(world, call)` returns one call per rank. Provisional."""
    if DISPATCH_MODES.setdefault(name, dispatch) is not dispatch:
        raise InputError(f"There is already a dispatch mode {name!r}.")


def register_collect(name: str, merge: Merge, *, sends: Callable[[ParallelInfo], bool] = lambda info: True) -> None:
    """Add a mode: `merge(world, calls, results)` gets, by rank, the results of the ranks that `sends`. Provisional."""
    if COLLECT_MODES.setdefault(name, Collect(merge, sends)).merge is not merge:
        raise InputError(f"There is already a collect mode {name!r}.")


def _broadcast(world: World, call: Call) -> list[Call]:
    return [call] * len(world.ranks)


def _path(world: World, call: Call) -> list[Call]:
    """Make the first argument absolute, for ranks on machines that lack the driver's working directory."""
    return _broadcast(world, call.with_first(os.path.abspath(os.path.expanduser(call.args[0]))))


def _model_path(world: World, call: Call) -> list[Call]:
    """Like `_path`, but leave a hub name, or None, as it is."""
    is_folder = bool(call.args and call.args[0]) and os.path.isdir(os.path.expanduser(call.args[0]))
    return (_path if is_folder else _broadcast)(world, call)


def _by_dp_rank(world: World, make: Callable[[int], Call]) -> list[Call]:
    calls = [make(rank) for rank in range(world.config.parallel.dp)]
    return [calls[info.dp_rank] for info in world.ranks]


def _is_batch(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)


def _batch_length(mode: str, call: Call) -> int:
    lengths = [len(value) for value in call.values() if _is_batch(value)]
    if len(set(lengths)) != 1:
        raise InputError(f"Dispatch {mode!r} needs list, array or tensor arguments of one length, but got {lengths}.")
    return lengths[0]


def _take(call: Call, where: int | slice) -> Call:
    def take(value: Any) -> Any:
        if not _is_batch(value):
            return value
        return value[where].clone() if isinstance(value, torch.Tensor) else value[where]  # a view pickles whole

    return call.map(take)


def _dp(world: World, call: Call) -> list[Call]:
    if (length := _batch_length("dp", call)) != (size := world.config.parallel.dp):
        raise InputError(f"Dispatch 'dp' needs one item for each of the {size} DP ranks, but got {length}.")
    return _by_dp_rank(world, lambda rank: _take(call, rank))


def _dp_split(world: World, call: Call) -> list[Call]:
    each, leftover = divmod(_batch_length("dp_split", call), size := world.config.parallel.dp)
    edges = [rank * each + min(rank, leftover) for rank in range(size + 1)]
    return _by_dp_rank(world, lambda rank: _take(call, slice(edges[rank], edges[rank + 1])))


class Request(NamedTuple):
    """What a call wants planned. The samples have not been checked."""

    samples: Sequence[Sample]
    loss: LossBase | None
    read_all: bool


@dataclass(frozen=True)
class DispatchSamples:
    """Plans the first argument, for the loss among the others if there is one.

    Attributes:
        for_policy: Routes belong to the policy. For a reference, a teacher or a critic they are not even sent.
        may_skip: Leave out the samples that add no gradient to the loss.
    """

    for_policy: bool = True
    may_skip: bool = True

    def __call__(self, world: World, call: Call) -> list[Call]:
        samples, loss, read_all = self.request(world, call)
        batches = plan(samples, loss, world.config, world.costs, read_all=read_all, may_skip=self.may_skip)
        return _by_dp_rank(world, lambda rank: call.with_first(batches[rank]))

    def request(self, world: World, call: Call) -> Request:
        if not call.args:
            raise InputError("Dispatch 'samples' needs the samples as the method's first argument.")
        samples = call.args[0]
        if isinstance(samples, Sequence) and not (self.for_policy and world.config.model.head == "lm"):
            samples = [
                s.replace(routed_experts=None) if getattr(s, "routed_experts", None) is not None else s for s in samples
            ]
        loss = next((value for value in call.values() if isinstance(value, LossBase)), None)
        return Request(samples, loss, read_all=bool(call.kwargs.get("return_routes")))


def _all(world: World, calls: Sequence[Call], results: dict[int, Any]) -> list[Any]:
    return list(results.values())


def _first(world: World, calls: Sequence[Call], results: dict[int, Any]) -> Any:
    return results[0]


def _in_dp_order(world: World, calls: Sequence[Call], results: dict[int, Any]) -> list[Any]:
    return [results[rank] for rank in sorted(results, key=lambda rank: world.ranks[rank].dp_rank)]


def _dp_flat(world: World, calls: Sequence[Call], results: dict[int, Any]) -> Any:
    parts = _in_dp_order(world, calls, results)
    if all(isinstance(part, torch.Tensor) for part in parts):
        return torch.cat(parts)
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return [item for part in parts for item in part]


def _in_input_order(world: World, calls: Sequence[Call], results: dict[int, Any]) -> list[Any]:
    ordered: dict[int, Any] = {}
    for rank, items in results.items():
        batch: RankBatch = calls[rank].args[0]
        if len(items) != len(batch):
            raise InputError(f"rank {rank} returned {len(items)} results for its {len(batch)} samples.")
        ordered.update(zip(batch.indices, items, strict=True))
    return [ordered[index] for index in sorted(ordered)]


def _sample_lists(world: World, calls: Sequence[Call], results: dict[int, Any]) -> Any:
    """Like `samples`, for a method that may also return a tuple of such lists."""
    if not isinstance(next(iter(results.values())), tuple):
        return _in_input_order(world, calls, results)
    columns = zip(*results.values(), strict=True)
    return tuple(_in_input_order(world, calls, dict(zip(results, lists, strict=True))) for lists in columns)


def _holds_output(info: ParallelInfo) -> bool:
    return info.holds_output


DISPATCH_MODES.update(broadcast=_broadcast, dp=_dp, dp_split=_dp_split, samples=DispatchSamples())
DISPATCH_MODES.update(_path=_path, _model_path=_model_path, _without_routes=DispatchSamples(for_policy=False))
DISPATCH_MODES.update(_every_sample=DispatchSamples(may_skip=False))
register_collect("all", _all)
register_collect("first", _first, sends=lambda info: info.rank == 0)
register_collect("dp", _in_dp_order, sends=_holds_output)
register_collect("dp_flat", _dp_flat, sends=_holds_output)
register_collect("samples", _in_input_order, sends=_holds_output)
register_collect("_sample_lists", _sample_lists, sends=_holds_output)
