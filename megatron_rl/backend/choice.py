"""Which backend a config asks for. Importing this loads none of them."""

from typing import TYPE_CHECKING

from megatron_rl.config import WorkerConfig
from megatron_rl.device import Device, select_device

if TYPE_CHECKING:
    from megatron_rl.backend.base import Backend


def backend_device(config: WorkerConfig) -> Device:
    """Call this before anything starts CUDA. Megatron orders its overlapped collectives by having one work queue."""
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if config.backend == "megatron" else {}  # FSDP overlaps by streams
    return select_device(config.device, **queues)


def backend_class(config: WorkerConfig) -> "type[Backend]":
    if config.backend == "fsdp":
        from megatron_rl.backend.fsdp.backend import FSDPBackend

        return FSDPBackend
    from megatron_rl.backend.megatron.backend import MegatronBackend

    return MegatronBackend
