"""The ways in which a bucket reaches a server, one a file."""

from collections.abc import Sequence

import torch

from megatron_rl.weights.transports.base import Transport
from megatron_rl.weights.transports.disk import Disk
from megatron_rl.weights.transports.http import Http
from megatron_rl.weights.transports.process_group import ProcessGroup
from megatron_rl.weights.transports.shared_memory import SharedMemory
from megatron_rl.weights.update import Endpoint

TRANSPORTS: dict[str, type[Transport]] = {
    "process_group": ProcessGroup,
    "shared_memory": SharedMemory,
    "http": Http,
    "disk": Disk,
}


def choose_transport(servers: Sequence[Endpoint], device: torch.device) -> str:
    """Memory is shared only with servers that are known to be beside the ranks: a wrong guess kills the server."""
    if any(server.facts["device"] != device.type for server in servers):
        return "http"
    if all(server.beside is not None for server in servers):
        return "shared_memory"
    return "process_group" if all(server.facts["pp_size"] == 1 for server in servers) else "http"
