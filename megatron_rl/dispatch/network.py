"""Which network interface the processes of a Ray node use to reach each other."""

import ipaddress
import os
import socket

import psutil

from megatron_rl.errors import InputError
from megatron_rl.ranks import loopback_interface


def gloo_environment(address: str) -> dict[str, str]:
    """In a Ray process, put gloo on the interface that has this node's `address`, unless the user has chosen one.

    Left to itself, gloo listens at the address of the machine's name, which on Debian and Ubuntu is on loopback.
    """
    return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or _interface_with(address)}


def _interface_with(address: str) -> str:
    if ipaddress.ip_address(address).is_loopback:
        return loopback_interface()
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    raise InputError(
        f"No interface of {socket.gethostname()} has its Ray node's address, {address}. Set GLOO_SOCKET_IFNAME there."
    )
