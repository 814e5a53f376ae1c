"""Triton without a GPU: its interpreter, and its compiler for sm_90."""

import multiprocessing
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from megatron_rl.ranks import environment, loopback_interface


def interpreter():
    """Return a pool of one new process. Triton chooses its interpreter when it is imported."""
    with environment(TRITON_INTERPRET="1", GLOO_SOCKET_IFNAME=loopback_interface()):
        return multiprocessing.get_context("spawn").Pool(1)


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
