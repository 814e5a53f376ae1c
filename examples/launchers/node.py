"""One Ray node of launch.sh. It reads its environment from standard input, and runs until that input closes.

node.py head FOLDER HOST...   writes FOLDER/address when it is up, and FOLDER/ready when every host has joined
node.py join ADDRESS
"""

import os
import select
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path


def read_environment() -> None:
    """`NAME=value` entries, each ended by a NUL, and then an empty one. On a command line, others could read them."""
    text = b""
    while not text.endswith(b"\0\0"):
        text += os.read(0, 1 << 16) or sys.exit("The launcher has gone.")
    os.environb.update(entry.split(b"=", 1) for entry in text[:-2].split(b"\0"))


def own_address(peer: str) -> str:
    """Return this machine's address on its route to `peer`. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((peer, 1))
        except OSError as error:
            sys.exit(f"There is no route from {socket.gethostname()} to {peer}: {error}")
        return probe.getsockname()[0]


def check_is_here(host: str) -> None:
    with socket.socket() as probe:
        try:
            probe.bind((host, 0))
        except OSError as error:
            sys.exit(f"Run the launcher on the first host, {host}, and not on {socket.gethostname()}: {error}")


def while_needed(node) -> Iterator[None]:
    while not select.select([0], [], [], 0.2)[0]:
        if dead := [name for name, _ in node.dead_processes()]:
            sys.exit(f"Ray's {dead[0]} has stopped on {socket.gethostname()}. See {node.get_logs_dir_path()}.")
        yield


def main(role: str, where: str, *hosts: str) -> None:
    from megatron_rl.compat.ray import cluster_node

    if role == "join":
        with cluster_node(own_address(where.rpartition(":")[0]), where) as node:
            for _ in while_needed(node):
                pass
        return
    check_is_here(hosts[0])
    folder = Path(where)
    with cluster_node(own_address(hosts[1] if hosts[1:] else "127.0.0.1"), None) as node:
        (folder / "address").write_text(node.gcs_address)
        for _ in while_needed(node):
            if not (folder / "ready").exists() and len(node.get_gcs_client().get_all_node_info()) == len(hosts):
                (folder / "ready").write_text("yes")


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the trainer needs this node to finish its step and save. Ray's
    # processes set handlers of their own, but they inherit this mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.argv[1] != "--again":  # Python reads PYTHONPATH, and the loader LD_LIBRARY_PATH, only at the start
        read_environment()
        os.execv(sys.executable, [sys.executable, __file__, "--again", *sys.argv[1:]])
    main(*sys.argv[2:])
