"""Follow every tensor: in Python by a function mode, and in the kernels and the backward pass by a dispatch mode."""

import contextlib
import os
import sys
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
import typing_extensions
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.pretend_gpu import patches, rules
from tests.support.pretend_gpu.memory import (
    GPU,
    HOST,
    Memory,
    as_host_memory,
    names_gpu,
    on_gpu,
    plain_torch,
    require,
    spoil,
    storage_of,
    tensors_in,
    was_freed,
)
from tests.support.pretend_gpu.operators import EMULATIONS

aten = torch.ops.aten


class _Placing(NamedTuple):
    """Where the operators under one Python call put new tensors.

    Attributes:
        asked: Whether the caller named the GPU, or None if it named no device.
        ambient: Whether the call has an operand on the GPU. That decides for an operator which has none itself.
        copies_wait: False in a collective, where a copy is gloo's own doing.
    """

    asked: bool | None = None
    ambient: bool = False
    copies_wait: bool = False


class PretendGpu:
    """Install it after the imports and before the process group. It lasts as long as the process, on one thread.

    Args:
        twins: Run the Triton kernels' torch twins, for a model that is too large for Triton's interpreter.

    Attributes:
        waits: How often the host would have waited for the GPU, by line of source and cause.
        ran: How often each Triton kernel, and each operator that only CUDA has, was called.
        nccl_calls: By the name of each NCCL group, the collectives that it has carried.
    """

    carrier = "gloo"  # what carries NCCL's traffic
    not_the_caller = (
        *(os.path.dirname(path) for path in (torch.__file__, __file__)),
        contextlib.__file__,
        typing_extensions.__file__,
    )

    def __init__(self, twins=False):
        self.twins, self.memory = twins, Memory()
        self.waits, self.ran, self.nccl_calls = Counter(), Counter(), {}
        self._in_flight = []  # non-blocking copies to the host, as their targets and their values
        self._placing = _Placing()

    def install(self):
        gpu = self

        class Functions(TorchFunctionMode):
            def __torch_function__(self, function, classes, args=(), kwargs=None):
                return gpu._on_function(function, args, kwargs or {})

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, operator, classes, args=(), kwargs=None):
                if DTensor in classes:  # it comes back with this rank's shard
                    return NotImplemented
                with torch._C.DisableTorchFunction():
                    return gpu.on_operator(operator, args, kwargs or {})

        functions, run_backward = Functions(), torch.autograd._engine_run_backward

        def _run_backward(roots, *args, **kwargs):
            """torch takes a function mode off while it handles `backward`, but a custom backward pass needs it."""
            mode = contextlib.nullcontext() if functions in _get_current_function_mode_stack() else functions
            with self._placed(_Placing(ambient=any(map(on_gpu, tensors_in(roots))))), mode:
                return run_backward(roots, *args, **kwargs)

        torch.autograd._engine_run_backward = _run_backward
        torch.compiler.set_stance("force_eager")
        for patch in (patches.tensors, patches.triton_kernels, patches.cuda, patches.nccl):
            patch(self)
        functions.__enter__()
        Operators().__enter__()
        return self

    def caller(self):
        """Return the line of source at work, or in the backward pass of one of torch's operators its node's name."""
        frame, node = sys._getframe(1), torch._C._current_autograd_node()
        while frame.f_code.co_filename.startswith(self.not_the_caller) and frame.f_back:
            if frame.f_code.co_name == "_run_backward" and node is not None:
                return node.name()
            frame = frame.f_back
        return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"

    def wait(self, cause):
        self.waits[self.caller(), cause] += 1
        with plain_torch():
            while self._in_flight:
                target, values = self._in_flight.pop()
                target.data.copy_(values)

    @contextlib.contextmanager
    def _placed(self, placing):
        before, self._placing = self._placing, placing
        try:
            yield
        finally:
            self._placing = before

    def _on_function(self, function, args, kwargs):
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "_parse_to"):
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False, "is_meta": False}
            field = getattr(function.__self__, "__name__", "") if name == "__get__" else ""
            return answers[field] if field in answers and on_gpu(args[0]) else function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return self._move(name, *args, **kwargs)
        if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
            require(name not in ("numpy", "__array__"), "A GPU's tensor has no NumPy form. Call .cpu() first.")
            require(name not in ("pin_memory", "share_memory_"), f"{name} needs a host tensor.")
            if name == "type" and len(args) == 1 and not kwargs:
                return torch.empty(0, dtype=args[0].dtype).type().replace("torch.", "torch.cuda.")
            if name == "get_device":
                return 0
            if name == "tolist":
                return self._move("cpu", args[0].detach()).tolist()
        if name == "pin_memory":
            return args[0].clone()
        operands = [one for one in tensors_in((args, kwargs)) if on_gpu(one)]
        kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
        if asked := None if kwargs.get("device") is None else names_gpu(kwargs["device"]):
            kwargs["device"] = HOST
        if (generator := kwargs.get("generator")) is not None and (asked or operands):
            require(names_gpu(generator.device), f"{name} got the host's generator for a GPU's tensor.")
        if function in (torch.tensor, torch.as_tensor):
            return self._from_data(function, args, kwargs, asked, operands)
        collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
        with self._placed(_Placing(asked, bool(operands), not collective)):
            return function(*args, **kwargs)

    def _from_data(self, function, args, kwargs, asked, operands):
        if isinstance(args[0], Tensor):
            there = on_gpu(args[0]) if asked is None else asked
            options = {"dtype": kwargs.get("dtype") or args[0].dtype, "copy": function is torch.tensor}
            return self._move("to", args[0], GPU if there else HOST, **options)
        for _ in operands:
            self.wait("a list of tensors is read one by one")
        with plain_torch():
            made = function(self.readable(args[0]) if operands else args[0], *args[1:], **kwargs)
        return self._move("cuda", made) if asked else made

    def readable(self, data):
        return data

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        dtype, non_blocking = None, kwargs.get("non_blocking", False)
        if args and isinstance(args[0], Tensor):
            there, dtype = on_gpu(args[0]), args[0].dtype
        elif name == "to":
            args = [GPU if type(one) is int else one for one in args]
            kwargs = {key: GPU if type(one) is int else one for key, one in kwargs.items()}
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(*args, **kwargs)
            there = on_gpu(tensor) if device is None else names_gpu(device)
        else:
            there = name == "cuda"
        with self._placed(_Placing(there, there, True)):
            return Tensor.to(tensor, dtype or tensor.dtype, non_blocking, copy or there != on_gpu(tensor))

    def on_operator(self, operator, args, kwargs):
        operands, kind = list(tensors_in((args, kwargs))), operator.overloadpacket
        if operator.namespace == "c10d":
            return self._collective(operator, args, kwargs, operands)
        if operator.is_view or kind in (aten.set_, aten.lift_fresh):
            return operator(*args, **kwargs)
        there, on_host = [one for one in operands if on_gpu(one)], [one for one in operands if not on_gpu(one)]
        freed = kind not in rules.UNWRITTEN and any(map(was_freed, there))
        require(not freed, f"{operator} touches a tensor whose memory was given back.")
        for target, _ in self._in_flight:
            early = any(storage_of(one) is storage_of(target) for one in on_host)
            require(not early, f"{operator} uses the target of a non-blocking copy to the host before any wait.")
        asked, ambient, _ = self._placing
        to_gpu = asked if asked is not None else bool(there) if operands else ambient
        if kind in (aten.copy_, aten._to_copy):
            return self._copy(operator, args, kwargs, on_gpu(args[0]) if kind is aten.copy_ else to_gpu)
        if there:
            rules.check_operator(operator, args, kwargs, on_host)
            for cause in rules.causes_to_wait(operator, args, kwargs):
                self.wait(cause)
        result = self.run(operator, args, kwargs, to_gpu)
        for one in tensors_in(result) if to_gpu else ():
            if not any(one is other for other in on_host):
                self.memory.mark(one)
                if kind in rules.UNWRITTEN:
                    spoil(one)
        return result

    def run(self, operator, args, kwargs, to_gpu):
        if to_gpu and operator in EMULATIONS:
            self.ran[operator.overloadpacket.__name__] += 1
            return EMULATIONS[operator](*args, **kwargs)
        return operator(*args, **kwargs)

    def _copy(self, operator, args, kwargs, to_gpu):
        in_place = operator.overloadpacket is aten.copy_
        source = args[1 if in_place else 0]
        non_blocking = kwargs.get("non_blocking") or (in_place and len(args) > 2 and args[2])
        crosses = isinstance(source, Tensor) and on_gpu(source) != to_gpu
        if crosses and not non_blocking and self._placing.copies_wait:
            self.wait("blocking copy to the GPU" if to_gpu else "copy to the host")
        result = self.run(operator, args, kwargs, to_gpu)
        if to_gpu:
            self.memory.mark(result)
        elif crosses and non_blocking and result.numel():
            self._in_flight.append((result, result.clone()))
            spoil(result)
        return result

    def _collective(self, operator, args, kwargs, operands):
        at = [argument.name for argument in operator._schema.arguments].index("process_group")
        group, name = dist.ProcessGroup.unbox(args[at]), operator.overloadpacket.__name__
        calls = self.nccl_calls.get(group.group_name)
        rules.check_collective(name, operands, nccl=calls is not None)
        if calls is not None:
            calls[name] += 1
        return self.communicate(operator, args, kwargs, group)

    def communicate(self, operator, args, kwargs, group):
        return operator(*args, **kwargs)

    def on_launch(self, name, named_tensors, run):
        """A Triton kernel, which `run` interprets."""
        for argument, tensor in named_tensors.items():
            require(on_gpu(tensor), f"The Triton kernel {name} got a host tensor as {argument}.")
            require(not was_freed(tensor), f"The Triton kernel {name} got memory that was given back as {argument}.")
        self.ran[name] += 1
        with as_host_memory(named_tensors.values()):
            run()
