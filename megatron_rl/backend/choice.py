"""Which backend a config asks for. Importing this loads none of them."""

from typing import TYPE_CHECKING

from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device, select_device

if TYPE_CHECKING:
    from megatron_rl.backend.base import Backend


def backend_device(config: WorkerConfig) -> Device:
    """Call this before anything starts CUDA. Megatron orders its overlapped collectives by having one work queue."""
    return select_device(config.device, CUDA_DEVICE_MAX_CONNECTIONS="1")


def backend_class(config: WorkerConfig) -> "type[Backend]":
    from megatron_rl.backend.megatron.backend import MegatronBackend

    return MegatronBackend
