"""Triton without a GPU: its interpreter, and its compiler for sm_90."""

import ast
import multiprocessing
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from megatron_rl.ranks import environment, loopback_interface


def interpreter():
    """Return a pool of one new process. Triton chooses its interpreter when it is imported."""
    with environment(TRITON_INTERPRET="1", GLOO_SOCKET_IFNAME=loopback_interface()):
        return multiprocessing.get_context("spawn").Pool(1, mend_interpreter)


def mend_interpreter():
    """It holds bf16 as integers. It would do arithmetic on those, and cut off where a GPU rounds.

    A GPU also adds up each entry of a tile's product in the same way, which NumPy's fp32 product need not do.
    """
    import triton.language as tl
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import ASTTransformer, InterpreterBuilder, TensorHandle

    cast = InterpreterBuilder.cast_impl

    def widened(one):
        if one.dtype.scalar != tl.bfloat16:
            return one
        return TensorHandle((one.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder, source, dtype):
        source = widened(source)
        if dtype.scalar != tl.bfloat16:
            return cast(builder, source, dtype)
        bits = source.data.astype(np.float32).view(np.uint32)
        return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)

    def dot(builder, left, right, total, *unused):
        product = np.matmul(widened(left).data, widened(right).data, dtype=np.float64)
        return TensorHandle((product + total.data).astype(np.float32), tl.float32)

    def in_fp32(operation):
        def rounded(builder, *args):
            *operands, function = args
            if operands[0].dtype.scalar != tl.bfloat16:
                return operation(builder, *args)
            result = operation(builder, *map(widened, operands), function)
            return result if result.data.dtype == np.bool_ else rounding_cast(builder, result, tl.bfloat16)

        return rounded

    InterpreterBuilder.unary_op = in_fp32(InterpreterBuilder.unary_op)
    InterpreterBuilder.binary_op = in_fp32(InterpreterBuilder.binary_op)
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = rounding_cast, dot
    ASTTransformer.visit_For = _with_tensor_counter
    Autotuner.prune_configs = last_configuration(Autotuner.prune_configs)


def _with_tensor_counter(transformer, loop):
    """The interpreter counts in a Python int, which lacks the `to` that flash-linear-attention calls on a counter."""
    if f"{(counter := ast.unparse(loop.target))}.to(" in ast.unparse(loop):
        loop.body[:0] = ast.parse(f"{counter} = {counter}").body  # it makes a tensor of whatever is assigned
    return transformer.generic_visit(loop)


def last_configuration(prune_configs):
    """flash-linear-attention times a kernel's configurations. Without a GPU, take the last, which has large tiles."""
    return lambda tuner, arguments: prune_configs(tuner, arguments)[-1:]


@contextmanager
def compiling_for_sm_90(cache):
    """Have each launch compile its kernel and run nothing. Yield the variants so far, by their hashes."""
    import triton

    target, run, variants = triton.backends.compiler.GPUTarget("cuda", 90, 32), triton.JITFunction.run, {}
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )

    def compile_only(kernel, *args, warmup, **options):
        compiled = run(kernel, *args, warmup=True, **options)
        variants[compiled.hash] = compiled

    with (
        environment(TRITON_CACHE_DIR=str(cache)),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield variants
