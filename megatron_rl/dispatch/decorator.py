"""`@dispatch_collect`, which gives a worker method the same meaning in one process, under torchrun and on Ray.

On Ray the driver dispatches and collects. Without Ray every rank does both for itself, from the same arguments.
"""

import functools
import inspect
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from megatron_rl import lockstep
from megatron_rl.ambient import torch_defaults
from megatron_rl.dispatch.modes import COLLECT_MODES, DISPATCH_MODES, Call, Collect, Dispatch, DispatchSamples, World
from megatron_rl.errors import InputError, suggest
from megatron_rl.packing.plan import RankBatch
from megatron_rl.ranks import gather, together
from megatron_rl.sample import Sample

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

    def run(self, worker: Any, call: Call) -> Any:
        """Run this rank's share of a call."""
        outer, worker._dispatched = worker._dispatched, True
        try:
            with lockstep.watched(), torch_defaults():
                return self.method(worker, *call.args, **call.kwargs)
        finally:
            worker._dispatched = outer


def dispatch_collect(dispatch: str = "broadcast", collect: str = "all") -> Callable[[Method], Method]:
    """Say how a method of a `MegatronWorker` subclass shares out its arguments and gathers its results.

    Inside a decorated method, a call to another one runs on this rank alone, with the arguments as given. The exception
    is a plain list passed to a `samples` method, which every rank must pass and which is dispatched as usual.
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
        with together():
            calls = spec.split(world, call)
        if takes_samples and info.world_size > 1 and len(set(gather(_fingerprint(call.args[0])))) > 1:
            raise InputError(
                "The ranks passed different samples. Pass the whole batch on every rank: the worker shares it out."
            )
        result = spec.run(worker, calls[info.rank])
        results = gather(result if spec.collect.sends(info) else None)
    return spec.merge(world, calls, results)


def _fingerprint(samples: Sequence[Sample]) -> int:
    """Each rank trains on its own share of its own list, so lists that differ would silently lose samples."""
    checksum = 0
    groups: dict[Hashable, int] = {}
    for sample in samples:
        values = [groups.setdefault(sample.group, len(groups)), *(value for _, value in sorted(sample.extra.items()))]
        values += [value for name, value in vars(sample).items() if name != "group"]
        values += vars(sample.teacher_topk).values() if sample.teacher_topk else []
        for value in values:
            if isinstance(value, Tensor):
                plain = value.view(torch.int16) if value.dtype == torch.bfloat16 else value  # NumPy lacks that type
                checksum = zlib.crc32(plain.numpy().tobytes(), checksum)
            checksum = zlib.crc32(repr(value).encode() if isinstance(value, int | float) else b"|", checksum)
    return checksum
