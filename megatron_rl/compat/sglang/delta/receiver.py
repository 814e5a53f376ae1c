"""Apply deltas to one rank's model, whatever its sharding and its fused weights.

During a full update we watch the model's own loader, and note which part of each tensor it copies to which part of a
parameter. For a delta we read those parts back, write the changed elements into them, and give the tensor to the same
loader. So whatever the loader derives from a weight is derived again, and the server keeps no copy of the weights.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl.compat.sglang.delta.encoding import SUFFIX, apply_delta, checksum, signed

Weights = Iterable[tuple[str, Tensor]]
_MOST_HELD_BYTES = 2 << 30


class _Region(NamedTuple):
    """The arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def _region(view: Tensor) -> _Region:
    return _Region(tuple(view.shape), view.stride(), int(view.storage_offset()))


class _Copy(NamedTuple):
    source: _Region
    parameter: str
    memory: tuple[torch.dtype, int]  # the parameter's, which SGLang may replace by a repacked one
    target: _Region


def _memory(tensor: Tensor) -> tuple[torch.dtype, int]:
    return tensor.dtype, tensor.untyped_storage().nbytes()


@dataclass
class _Trace:
    """What the loader did with one tensor. If it computed anything from it, the tensor cannot be read back."""

    shape: torch.Size
    dtype: torch.dtype
    copies: list[_Copy] = field(default_factory=list)
    is_transformed: bool = False

    def parts(self, parameters: Mapping[str, Tensor]) -> list[tuple[_Region, Tensor]] | None:
        """Return the regions of the tensor that this rank holds, each with a view of a parameter."""
        if self.is_transformed:
            return None
        parts = []
        for source, name, memory, target in self.copies:
            if name not in parameters or _memory(parameters[name]) != memory:
                return None
            parts.append((source, parameters[name].as_strided(*target)))
        return parts


class _Scratch:
    """The whole tensors that we make for the loader, on its device.

    From a folder, one call brings the whole model, and gpt-oss's loader takes all of it before it writes any.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._alive: WeakSet[UntypedStorage] = WeakSet()

    def new(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self._alive.add(tensor.untyped_storage())
        return tensor

    def load(self, load: Callable[[Weights], Any], weights: Iterator[tuple[str, Tensor]]) -> Any:
        """End a call once the loader holds too much, and give it the rest in another."""
        is_cut = True

        def until_full() -> Weights:
            nonlocal is_cut
            for pair in weights:
                yield pair
                sizes = sorted(storage.nbytes() for storage in self._alive)
                if is_cut := sum(sizes[:-1]) > _MOST_HELD_BYTES:  # any loader holds one, however large
                    return

        while is_cut:
            is_cut = False
            result = load(until_full())
        return result


class _Tracer(TorchDispatchMode):
    """It changes no operation. A view is known by its storage, so each tensor is given a storage of its own."""

    def __init__(self, traces: dict[str, _Trace], parameters: Mapping[str, Tensor], scratch: _Scratch) -> None:
        super().__init__()
        self._traces, self._scratch = traces, scratch
        self._names = {parameter.untyped_storage().data_ptr(): name for name, parameter in parameters.items()}
        self._watched: WeakKeyDictionary[UntypedStorage, _Trace] = WeakKeyDictionary()

    def watch(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, given in weights:
            tensor = self._scratch.new(given.shape, given.dtype).copy_(given)
            self._watched[tensor.untyped_storage()] = self._traces[name] = _Trace(tensor.shape, tensor.dtype)
            vars(tensor)["_sglang_runai_streamer_tensor"] = True  # or SGLang may load it in a thread, out of our sight
            yield name, tensor

    def finish(self) -> None:
        """A tensor that the loader has kept may yet be used, out of our sight."""
        for trace in self._watched.values():
            trace.is_transformed = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and (trace := self._watched.get(storage := tensor.untyped_storage())):
                if func is torch.ops.aten.copy_.default:
                    self._note_copy(trace, *args[:2])
                elif not (func.is_view and all(view.untyped_storage() is storage for view in tree_leaves(result))):
                    trace.is_transformed = True
        return result

    def _note_copy(self, trace: _Trace, target: Tensor, source: Tensor) -> None:
        name = self._names.get(target.untyped_storage().data_ptr())
        is_lossless = source.dtype == trace.dtype and target.dtype in (source.dtype, torch.float32)
        if name is not None and is_lossless and source.shape == target.shape:
            trace.copies.append(_Copy(_region(source), name, _memory(target), _region(target)))
        else:
            trace.is_transformed = True


class Held(NamedTuple):
    """What one rank holds of a tensor: the checksum of each region, or None if it cannot read the tensor back."""

    numel: int
    checksums: list[tuple[_Region, int]] | None


class Receiver:
    """It takes the place of the model's `load_weights`.

    Attributes:
        is_watching: Whether a full update is under way.
        baseline: The trainer's name for the weights that the model holds. Any load clears it.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._load = model, model.load_weights
        self._scratch = _Scratch(next(model.parameters()).device)
        self._traces: dict[str, _Trace] = {}
        self.is_watching = False
        self.baseline: str | None = None

    def __call__(self, weights: Weights, *arguments: Any, **options: Any) -> Any:
        self.baseline = None

        def load(some: Weights) -> Any:
            return self._load(some, *arguments, **options)

        if not self.is_watching:
            return self._scratch.load(load, self._decoded(weights))
        with _Tracer(self._traces, self._parameters(), self._scratch) as tracer:
            result = self._scratch.load(load, tracer.watch(weights))
        tracer.finish()
        return result

    def _parameters(self) -> dict[str, Tensor]:
        named = chain(self._model.named_parameters(), self._model.named_buffers())
        return {name: tensor.detach() for name, tensor in named}

    def _decoded(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """One at a time, since a bucket of deltas stands for many buckets of tensors."""
        parameters = self._parameters()
        for sent, given in weights:
            if (name := sent.removesuffix(SUFFIX)) == sent:
                yield name, given
            # An error would kill the server. If a delta is wrongly left out, the checksum tells.
            elif (trace := self._traces.get(name)) and (parts := trace.parts(parameters)):
                tensor = self._scratch.new(trace.shape, trace.dtype)
                for region, part in parts:
                    tensor.as_strided(*region).copy_(part)
                apply_delta(given.to(self._scratch.device), tensor)
                yield name, tensor

    def held(self) -> dict[str, Held]:
        """Read the parameters as they are now, after all that SGLang does at the end of an update."""
        parameters = self._parameters()
        found = {name: trace.parts(parameters) for name, trace in self._traces.items()}
        sums = [
            checksum(part.to(self._traces[name].dtype), region.offset, region.strides)
            for name, parts in found.items()
            for region, part in parts or ()
        ]
        on_host = iter(torch.stack(sums).tolist() if sums else ())
        return {
            name: Held(
                self._traces[name].shape.numel(),
                None if parts is None else [(region, next(on_host)) for region, _ in parts],
            )
            for name, parts in found.items()
        }


def whole_checksums(ranks: Iterable[Mapping[str, Held]]) -> dict[str, int]:
    """Add up the ranks' regions. A tensor is left out unless they cover it once, and all copies of a region agree."""
    by_name: dict[str, list[Held]] = defaultdict(list)
    for name, held in chain.from_iterable(rank.items() for rank in ranks):
        by_name[name].append(held)
    sums = {}
    for name, shares in by_name.items():
        distinct = {pair for held in shares for pair in held.checksums or ()}
        is_readable = all(held.checksums is not None for held in shares)
        covered = sum(math.prod(region.shape) for region, _ in distinct)
        if is_readable and len(dict(distinct)) == len(distinct) and covered == shares[0].numel:
            sums[name] = signed(sum(value for _, value in distinct))
    return sums
