"""Set aside the torch settings of whoever calls, so that a call in their process computes what it does on Ray."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Run a block without autocast or inference mode, with fp32 and the CPU as the default dtype and device.

    `no_grad` stays, since a user's method may rely on it. Code that needs gradients turns them on.
    """
    with ExitStack() as undo:
        if torch.is_inference_mode_enabled():  # a buffer that is first allocated in it could never be used for training
            undo.enter_context(torch.inference_mode(False))
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device_type, enabled=False))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            undo.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # this slows every torch call, so not without need
            undo.enter_context(torch.device("cpu"))
        yield
