"""Let unmodified Megatron-Core (0.16.1 to 0.19) run on the CPU and gloo. None of this is applied on CUDA.

Megatron's modules get a stand-in for their global name `torch`, whose "CUDA device" is the CPU. All other code keeps
the real module: wrapping `torch.empty` for everyone breaks `with torch.device("meta")`, and with it transformers.
A few methods of `Tensor` are replaced for everyone during a call, and act as ever unless Megatron is the caller.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from megatron_rl.patching import patched

_CPU = torch.device("cpu")


class _Overlay:
    """A module with a few attributes replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Stream:
    """Stands for a CUDA stream or event. Work on the CPU is already in order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def wait_stream(self, stream: "_Stream") -> None: ...

    def wait(self, stream: "_Stream") -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make


def _all_gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
    """gloo cannot gather tensors of unequal length, which the MoE dispatcher does when expert TP > 1."""
    if all(output.shape == tensor.shape for output in outputs):
        return torch.distributed.all_gather(outputs, tensor, group, async_op)
    outputs[torch.distributed.get_rank(group)].copy_(tensor)
    for source, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=source)
    return None


# A generator of its own, so that Megatron's seeding leaves the user's random numbers alone.
_GENERATOR = torch.Generator()
_RANDOM: dict[str, Any] = {
    "get_rng_state": lambda *_, **__: _GENERATOR.get_state(),
    "manual_seed": _GENERATOR.manual_seed,
}
_TORCH = _Overlay(
    torch,
    cuda=_Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=lambda: None,
        Stream=_Stream,
        current_stream=_Stream,
        stream=lambda stream: contextlib.nullcontext(),
        random=_Overlay(torch.cuda.random, **_RANDOM),
        **_RANDOM,
    ),
    distributed=_Overlay(torch.distributed, all_gather=_all_gather),
    **{name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty", "empty_like")},
)


def _called_by_megatron() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.")


def _cuda(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return self if _called_by_megatron() else torch._C.TensorBase.cuda(self, *args, **kwargs)


def _type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The optimizers compare `type()` with names such as "torch.cuda.FloatTensor"."""
    result = torch._C.TensorBase.type(self, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and _called_by_megatron() else result


def _split_sizes_to_numpy(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """The dispatcher converts its all-to-all split sizes only if they are on a GPU, and torch rejects tensors."""
    return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor


@functools.lru_cache(maxsize=1)
def _megatron_modules(loaded: int) -> list[ModuleType]:
    """Look again only when the number of loaded modules has changed."""
    return [module for name, module in list(sys.modules.items()) if name.startswith("megatron.")]


@contextlib.contextmanager
def megatron_on_cpu() -> Iterator[None]:
    """Wrap every call into Megatron in this. Every change lasts only for the block."""
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    with contextlib.ExitStack() as undo:
        for module in _megatron_modules(len(sys.modules)):
            if vars(module).get("torch") is torch:
                vars(module)["torch"] = _TORCH
                undo.callback(setattr, module, "torch", torch)
        for patch in (
            patched(torch.Tensor, cuda=_cuda, type=_type),
            patched(random, _set_cuda_rng_state=lambda state, *_, **__: _GENERATOR.set_state(state)),
            patched(moe_utils, te_general_gemm=None),  # the router uses it wherever Transformer Engine is installed
            patched(token_dispatcher, maybe_move_tensor_to_cpu=_split_sizes_to_numpy),
            patched(token_dispatcher.MoEAlltoAllTokenDispatcher, cuda_dtoh_stream=_Stream()),  # cached on the class
        ):
            undo.enter_context(patch)
        # Megatron's jit_fuser is torch.compile, which on a CPU needs a C++ compiler and recompiles for new lengths.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield
