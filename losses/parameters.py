"""Find a loss's own trainable parameters, under names that are the same in every process and every copy of the loss."""

import gc
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.errors import InputError

_IF_CONSTANT = "If it is meant to be constant, call requires_grad_(False) on it or on its module."
_HOLD_NOTHING = (str, bytes, int, float, type(None), type, ModuleType, FunctionType)
_UNORDERED = "{...}"


class LossParameter(NamedTuple):
    tensor: Tensor
    lr: float | None


def find_parameters(losses: Sequence[Any]) -> dict[str, LossParameter]:
    """Name each by its loss's class and its path there. Among losses of one class, the second is `Class#2`."""
    seen: dict[int, Any] = {id(loss): loss for loss in losses}  # holds on to each, so that no id is used twice
    found, owners, derived = dict[str, LossParameter](), Counter[str](), []
    for loss in losses:
        name, tensors = type(loss).__name__, dict(_needing_gradients(loss, seen))
        derived += [name + path for path, tensor in tensors.items() if not tensor.is_leaf]
        if leaves := {path: tensor for path, tensor in tensors.items() if tensor.is_leaf}:
            owners[name] += 1
            owner = name if owners[name] == 1 else f"{name}#{owners[name]}"
            found |= {owner + path: LossParameter(tensor, loss.parameter_lr) for path, tensor in leaves.items()}
    if found and derived:
        raise InputError(f"{derived[0]} was computed from a parameter, and would not follow it. Compute it in forward.")
    for name, (tensor, _) in found.items():
        if tensor.dtype != torch.float32:
            raise InputError(f"{name} is a trainable parameter in {tensor.dtype}. Make it float32. {_IF_CONSTANT}")
        if _UNORDERED in name:
            raise InputError(f"{name} is a trainable parameter in a set, which gives it no lasting name. Use a list.")
    return found


def never_trained(name: str) -> str:
    return (
        f"{name} is a trainable parameter, but the values that forward returns do not depend on it, so it would never "
        f"change. If only some batches use it, add 0 * its sum to the values. {_IF_CONSTANT}"
    )


def _needing_gradients(loss: Any, seen: dict[int, Any]) -> Iterator[tuple[str, Tensor]]:
    """Look through attributes and containers, at any depth."""
    queue: deque[tuple[str, Any]] = deque([("", loss)])
    while queue:
        path, value = queue.popleft()
        if not isinstance(value, Tensor):
            for step, part in _parts(value):
                if not isinstance(part, _HOLD_NOTHING) and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((path + step, part))
        elif value.requires_grad:
            yield path, value


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):  # under the names that its author uses
        yield from ((f".{name}", parameter) for name, parameter in value.named_parameters())
    elif isinstance(value, MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, set | frozenset):
        yield from ((_UNORDERED, item) for item in value)
    elif isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from ((f"[{key!r}]", item) for key, item in items if not isinstance(item, _HOLD_NOTHING))
    attributes = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, part in vars(cls).items() if cls.__module__ != "builtins" else ():
            if not name.startswith("__") and name not in attributes:
                attributes[name] = getattr(value, name, None) if isinstance(part, MemberDescriptorType) else part
    yield from ((f".{name}", part) for name, part in attributes.items())


class StrayLeaves:
    """The tensors that a loss's gradient reaches and that nothing trains, such as those of a closure or a global."""

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters, self._own = parameters, set[Tensor]()
        self._found: list[weakref.ref[Tensor]] = []

    def search(self, total: Tensor, hidden: Tensor) -> None:
        """Walk the graph from `total` back to the model's `hidden` states, which is only the loss and the head."""
        nodes: list[Any] = [total.grad_fn]
        seen = {None, hidden.grad_fn}
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if node.name() == "torch::autograd::AccumulateGrad" and node.variable not in self._own:
                    self._own.update(self._parameters())  # FSDP gives a module other parameters while it runs
                    if node.variable not in self._own:
                        self._found.append(weakref.ref(node.variable))

    def check(self) -> None:
        """Call this after the backward passes. A leaf that a loss made for its own use has gone with its graph."""
        if any(leaf() is not None for leaf in self._found):
            gc.collect()
        for leaf in self._found:
            if (tensor := leaf()) is not None:
                raise InputError(
                    f"It uses a trainable parameter that it does not hold, of shape {list(tensor.shape)}. To have it "
                    f"trained, make it an attribute of the loss. {_IF_CONSTANT}"
                )
