"""Find a loss's own trainable parameters. No optimizer holds them, so they would get a gradient and never change."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import InputError

_WAY_OUT = (
    "Only the model is trained, so it would never change. If it is meant to be constant, call requires_grad_(False) "
    "on it or on its module. Otherwise update it in your own loop, and give the loss its value."
)
_HOLD_NOTHING = (str, bytes, int, float, type(None), type, ModuleType, FunctionType)


def check_holds_no_parameters(loss: object) -> None:
    """Look through attributes and containers, at any depth."""
    queue: deque[tuple[str, Any]] = deque([(type(loss).__name__, loss)])
    seen: dict[int, Any] = {id(loss): loss}  # holds on to each, so that no id is used twice
    while queue:
        path, value = queue.popleft()
        if not isinstance(value, Tensor):
            for step, part in _parts(value):
                if not isinstance(part, _HOLD_NOTHING) and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((path + step, part))
        elif value.requires_grad and value.is_leaf:
            raise InputError(f"{path} is a trainable parameter. {_WAY_OUT}")


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):  # under the names that its author uses
        yield from ((f".{name}", parameter) for name, parameter in value.named_parameters())
    elif isinstance(value, MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, dict | list | tuple | set | frozenset | deque):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from ((f"[{key!r}]", item) for key, item in items if not isinstance(item, _HOLD_NOTHING))
    yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
    for cls in type(value).__mro__:
        for name, part in vars(cls).items() if cls.__module__ != "builtins" else ():
            if not name.startswith("__"):
                yield f".{name}", getattr(value, name, None) if isinstance(part, MemberDescriptorType) else part


class StrayLeaves:
    """The tensors outside the model that a loss's gradient reaches, such as those of a closure or a global."""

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
                raise InputError(f"It uses a trainable parameter of its own, of shape {list(tensor.shape)}. {_WAY_OUT}")
