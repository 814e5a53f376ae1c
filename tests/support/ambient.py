"""Settings of torch that a caller may have on while it calls the library."""

from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def _default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def _default_device(device):
    torch.set_default_device(device)
    try:
        yield
        assert torch.empty(0).device.type == device
    finally:
        torch.set_default_device(None)


@contextmanager
def callers_settings(name):
    settings = {
        "none": [],
        "training": [torch.autocast("cpu", torch.bfloat16), torch.no_grad(), _default_device("meta")],
        "inference": [torch.inference_mode(), _default_dtype(torch.bfloat16), torch.device("meta")],
    }
    with ExitStack() as undo:
        for setting in settings[name]:
            undo.enter_context(setting)
        yield
