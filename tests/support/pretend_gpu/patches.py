"""The parts of torch and Triton that no mode reaches. Nothing here is ever undone."""

import contextlib
import functools
import sys
import types
import warnings
from collections import Counter

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.nn.attention.bias import CausalBias
from torch.utils import checkpoint

from tests.support.pretend_gpu.memory import GPU, is_marked, names_gpu, on_gpu, plain_torch, require, spoil
from tests.support.triton import mend_interpreter


def tensors(gpu):
    reduce, storages = Tensor._reduce_ex_internal, torch._C.StorageBase

    def pickled(tensor, protocol):
        require(not on_gpu(tensor), "A GPU's tensor was pickled. It would land on the reader's GPU.")
        return reduce(tensor, protocol)

    def new_mask(cls, *args):
        with plain_torch():
            return Tensor.__new__(cls)

    def resize(storage, size):
        storages.resize_(storage, size)
        if is_marked(storage):
            gpu.memory.resized(storage)
            with plain_torch():
                spoil(torch.empty(0, dtype=torch.uint8, device=storages.device.__get__(storage)).set_(storage))
        return storage

    Tensor._reduce_ex_internal, CausalBias.__new__, torch.UntypedStorage.resize_ = pickled, new_mask, resize
    Tensor.record_stream = lambda tensor, stream: require(on_gpu(tensor), "record_stream needs a GPU's tensor.")
    torch.UntypedStorage.device = property(lambda one: GPU if is_marked(one) else storages.device.__get__(one))
    # It compares what a recomputed layer saves, from inside an operator, where no function mode answers for the device.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda one: {"is": (one.shape, one.dtype, on_gpu(one))}
    warnings.filterwarnings("ignore", r"The \.grad attribute of a Tensor that is not a leaf", module=__package__)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made._on_gpu = names_gpu(device)
        return made

    @property
    def device(self):
        return GPU if self._on_gpu else super().device


def cuda(gpu):
    class Current(contextlib.nullcontext):
        """`torch.cuda.device`, which flash-linear-attention enters around its kernels."""

    class Queue:
        """A stream or an event. All work is done in order, so a missing wait between two streams goes unseen."""

        def __init__(self, *args, **kwargs): ...

        wait = wait_stream = wait_event = record = __init__

        def record_event(self):
            return self

        def synchronize(self):
            gpu.wait("synchronize")

    main, card = Queue(), types.SimpleNamespace(name="Pretend H100", major=9, minor=0, total_memory=80 << 30)
    card.memory_clock_rate, card.memory_bus_width = 2619000, 5120  # transformers chooses its experts' kernel by them
    answers = {"is_available": True, "is_initialized": True, "device_count": 1, "current_device": 0}
    answers |= {"get_device_capability": (9, 0), "get_device_properties": card, "is_bf16_supported": True}
    answers |= {"current_stream": main, "default_stream": main, "stream": contextlib.nullcontext()}
    answers |= {"is_current_stream_capturing": False, "_lazy_init": None, "set_device": None, "empty_cache": None}
    changes = {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()}
    changes |= {"device": Current, "Stream": Queue, "Event": Queue, "default_generators": (torch.Generator(),)}
    changes["synchronize"] = lambda device=None: main.synchronize()
    changes["memory_allocated"] = lambda device=None: gpu.memory.allocated
    changes["max_memory_allocated"] = lambda device=None: gpu.memory.peak
    changes["_lazy_call"] = lambda function, **kwargs: function()
    vars(torch.cuda).update(changes)
    for name in ("torch.cuda.random", "megatron.core.tensor_parallel.random"):  # they have imported some by name
        imported = vars(sys.modules[name])
        imported.update({key: changes[key] for key in changes.keys() & imported.keys()})
    torch.Generator = _Generator
    torch._C._accelerator_getAccelerator = lambda: None  # in a CUDA build, torch.accelerator would call the real driver


def nccl(gpu):
    make, all_gather = c10d._new_process_group_helper, dist.all_gather

    def make_group(size, rank, ranks, backend, *args, **kwargs):
        with plain_torch():
            group, store = make(size, rank, ranks, dist.Backend(gpu.carrier), *args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = backend, store
            gpu.nccl_calls.pop(group.group_name, None)  # a destroyed group's name may be used again
            if backend == "nccl":
                gpu.nccl_calls[group.group_name] = Counter()
        return group, store

    def object_device(group=None):
        return "cuda" if (group or dist.group.WORLD).group_name in gpu.nccl_calls else "cpu"

    def gather_any_lengths(outputs, tensor, group=None, async_op=False):
        """NCCL can, and gloo cannot."""
        if all(output.shape == tensor.shape for output in outputs):
            return all_gather(outputs, tensor, group, async_op)
        outputs[dist.get_rank(group)].copy_(tensor)
        for source, output in enumerate(outputs):
            dist.broadcast(output, group=group, group_src=source)

    c10d._new_process_group_helper, c10d._get_object_coll_device = make_group, object_device
    c10d.default_pg_nccl_timeout, torch.cuda.nccl.version = c10d.default_pg_timeout, lambda: (2, 0, 0)
    dist.all_gather = gather_any_lengths


def triton_kernels(gpu):
    from transformers.integrations import hub_kernels
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction

    from megatron_rl.kernels import convolution, fused, layer_passes, passes, sets, triton_passes
    from megatron_rl.kernels.fused import convolution as fused_convolution

    # transformers' own layers would find flash-linear-attention too, and spend minutes in the interpreter.
    hub_kernels._PACKAGE_SUPPORTED_DEVICES["fla"] = ()
    if gpu.twins:
        fused_convolution.TRITON_CONVOLUTION = convolution.TORCH_CONVOLUTION
        sets._except_in_fp32 = lambda flash, twin: twin
        fused.TRITON_LAYER_PASSES, triton_passes.TRITON_PASSES = layer_passes.TORCH_LAYER_PASSES, passes.TORCH_PASSES
        return
    assert isinstance(triton_passes._moments, InterpretedFunction), "Set TRITON_INTERPRET=1 before Triton is imported."
    mend_interpreter()
    # The operands are in host memory already. Its copying would keep them in cycles, and so in the count of bytes.
    GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *unused: None
    run = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        operands = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        gpu.on_launch(kernel.__name__, operands, functools.partial(run, kernel, *args, **kwargs))

    InterpretedFunction.run = launch
