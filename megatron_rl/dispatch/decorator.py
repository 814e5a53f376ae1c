"""`@dispatch_collect`, which gives a worker method the same meaning in one process, under torchrun and on Ray.

On Ray the driver dispatches and collects. Without Ray every rank does both for itself, from the same arguments or,
with local inputs, from its own share of the samples.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from megatron_rl import lockstep
from megatron_rl.ambient import torch_defaults
from megatron_rl.dispatch.agreement import check_routes, check_same_batch
from megatron_rl.dispatch.local import collect_share, plan_share
from megatron_rl.dispatch.modes import COLLECT_MODES, DISPATCH_MODES, Call, Collect, Dispatch, DispatchSamples, World
from megatron_rl.errors import InputError, suggest
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import gather, together

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class DispatchSpec:
    """A decorated method, with its modes."""

    method: Callable[..., Any]
    dispatch: Dispatch
    collect: Collect

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        bound = inspect.signature(self.method).bind(None, *args, **kwargs)
        return Call(bound.args[1:], bound.kwargs)

    def split(self, world: World, call: Call) -> Sequence[Call]:
        with torch_defaults():
            calls = self.dispatch(world, call)
        if len(calls) != len(world.ranks):
            raise InputError(f"The dispatch mode made {len(calls)} calls for {len(world.ranks)} ranks.")
        return calls

    def merge(self, world: World, calls: Sequence[Call], results: Sequence[Any]) -> Any:
        sent = {info.rank: results[info.rank] for info in world.ranks if self.collect.sends(info)}
        with torch_defaults():
            return self.collect.merge(world, calls, sent)

    def start(self, worker: Any, call: Call) -> Any:
        """Run this rank's share of a call that has just been split, after the checks that are left to the ranks."""
        if isinstance(self.dispatch, DispatchSamples):
            worker._check_open()
            check_routes(call.args[0], worker._world, worker.parallel_info)
        return self.run(worker, call)

    def run(self, worker: Any, call: Call) -> Any:
        outer, worker._dispatched = worker._dispatched, True
        try:
            with lockstep.watched(), torch_defaults():
                if not outer:
                    worker._begin_call(self.method.__name__)
                return self.method(worker, *call.args, **call.kwargs)
        finally:
            worker._dispatched = outer


def dispatch_collect(dispatch: str = "broadcast", collect: str = "all") -> Callable[[Method], Method]:
    """Say how a method of a `MegatronWorker` subclass shares out its arguments and gathers its results.

    Inside a decorated method, a call to another one runs on this rank alone, with the arguments as given. The exception
    is a plain list passed to a `samples` method, which is dispatched as if it came from outside.
    """
    for kind, name, modes in (("dispatch", dispatch, DISPATCH_MODES), ("collect", collect, COLLECT_MODES)):
        if name not in modes:
            public = [mode for mode in modes if not mode.startswith("_")]
            raise InputError(f"There is no {kind} mode {name!r}. {suggest(str(name), public)}")
    if collect == "samples" and not isinstance(DISPATCH_MODES[dispatch], DispatchSamples):
        raise InputError("collect='samples' needs dispatch='samples', which records the input order.")

    def decorate(method: Method) -> Method:
        spec = DispatchSpec(method, DISPATCH_MODES[dispatch], COLLECT_MODES[collect])

        @functools.wraps(method)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            return _call_without_driver(self, spec, spec.bind(args, kwargs))

        vars(wrapper)["dispatch_spec"] = spec
        return cast(Method, wrapper)

    return decorate


def own_spec(method: Any) -> DispatchSpec | None:
    """Return None if other code stands around the decorated method: `functools.wraps` copies the spec to a wrapper."""
    spec = getattr(method, "dispatch_spec", None)
    return spec if spec is not None and getattr(method, "__wrapped__", None) is spec.method else None


def _call_without_driver(worker: Any, spec: DispatchSpec, call: Call) -> Any:
    worker._check_open()
    takes_samples = isinstance(spec.dispatch, DispatchSamples)
    already_cut = bool(call.args) and isinstance(call.args[0], RankBatch) if takes_samples else worker._dispatched
    if already_cut:
        return spec.run(worker, call)
    world, info = worker._world, worker.parallel_info
    with lockstep.watched(), torch_defaults():
        if isinstance(spec.dispatch, DispatchSamples) and world.inputs == "local":
            own = call.with_first(plan_share(spec.dispatch, world, info, call))
            calls: Sequence[Call] = [
                own if one.dp_rank == info.dp_rank else call.with_first(None) for one in world.ranks
            ]
        else:
            with together():
                calls = spec.split(world, call)
            if isinstance(spec.dispatch, DispatchSamples) and info.world_size > 1:
                check_same_batch(spec.dispatch.request(world, call).samples)
        result = spec.start(worker, calls[info.rank])
        if world.inputs == "local" and spec.collect.is_per_sample:
            return collect_share(spec.collect, world, info, calls, result)
        results = gather(result if spec.collect.sends(info) else None)
    return spec.merge(world, calls, results)
