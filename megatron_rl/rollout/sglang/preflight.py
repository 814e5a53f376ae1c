"""Examine the servers' interpreter wherever a server may be launched, before any model is loaded.

On a cluster that is each node that can take a server, and not the driver, which may have other packages and no GPU.
"""

import os
from functools import partial

from megatron_rl.dispatch.cluster import expected_device, on_each_node
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.interpreter import Interpreter, anchored, examine


def survey(python: str | os.PathLike[str] | None, device: str, *, nccl: bool) -> list[Interpreter]:
    """`device` is `cpu` or `cuda`."""
    return on_each_node(partial(examine, anchored(python), nccl=nccl), device)


def check_interpreter(python: str | os.PathLike[str] | None, device: str, *, broadcasts: bool) -> None:
    """Refuse an interpreter that lacks SGLang, or whose NCCL the weights could not cross.

    Args:
        device: The option, which may be `auto`.
        broadcasts: Whether the ranks and the servers will share a process group.
    """
    device = expected_device(device)
    for found in survey(python, device, nccl=broadcasts and device == "cuda" and python is not None):
        if fault := found.sglang_fault() or found.nccl_fault():
            raise InputError(fault)
