"""Start Ray with no dashboard and no usage stats, so that it talks only to its own nodes (Ray 2.61)."""

import contextlib
import resource
import signal
from collections.abc import Iterator
from typing import Any

import psutil
import ray
from ray._private import node, parameter, ray_constants

from megatron_rl.patching import patched
from megatron_rl.ranks import LOOPBACK, environment

_OPEN_FILES = 65536


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    with (
        environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        # Unless this is off, Ray guesses the machine's address from its route to a public one, and swaps 127.0.0.1 for
        # that guess. Each node is told its address. Ray read the variable when it was imported.
        patched(ray_constants, ENABLE_RAY_CLUSTER=False),
        # Even with the dashboard and usage stats off, the dashboard's process asks three cloud metadata addresses.
        patched(node.Node, start_api_server=lambda *_, **__: None),
    ):
        yield


@contextlib.contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` sets a handler that exits, also over one that the user has set in order to save first."""
    theirs = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if theirs not in (signal.SIG_DFL, None, signal.getsignal(signal.SIGTERM)):
            signal.signal(signal.SIGTERM, theirs)


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Ray's processes set handlers of their own, but keep the mask that they inherit, and pass it on."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def loopback_ray() -> Iterator[None]:
    """Its processes outlast a SIGTERM to the whole job. They end with the block, or with this process."""
    with _starting(), _sigterm_blocked(), keeping_sigterm_handler():
        ray.init(address="local", include_dashboard=False, _node_ip_address=LOOPBACK, logging_level="warning")
    try:
        yield
    finally:
        with patched(node.Node, kill_all_processes=_kill_at_once):
            ray.shutdown()


def _kill_at_once(started: Any, kill: Any = node.Node.kill_all_processes, **unused: Any) -> None:
    """Ray would wait a second for each process to end on SIGTERM, and count on the raylet to end its children."""
    children = []
    for raylet in started.all_processes.get(ray_constants.PROCESS_TYPE_RAYLET, ()):
        if raylet.process.poll() is None:
            children += psutil.Process(raylet.process.pid).children()
    kill(started, check_alive=False, wait=True)
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


@contextlib.contextmanager
def cluster_node(host: str, head_address: str | None) -> Iterator[Any]:
    """Run one node at the IP address `host`: the head, on a free port, or one that joins `head_address`.

    `ray start` has none of the mends above, and `ray stop` ends every Ray process on the machine. This node's
    processes end with the block, or with this process.
    """
    # Only `ray.init` raises this limit. The head holds two files for each actor, and a shell often allows 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    options = parameter.RayParams(
        node_ip_address=host, gcs_address=head_address, include_dashboard=False, no_monitor=True
    )
    with _starting():
        started = node.Node(options, head=head_address is None, shutdown_at_exit=False, spawn_reaper=True)
    try:
        yield started
    finally:
        started.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
