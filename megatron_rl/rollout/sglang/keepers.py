"""One life of a launched replica: on each of its nodes, a Ray actor that is the parent of its server there."""

import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
import torch.distributed as dist

from megatron_rl.dispatch.network import gloo_environment
from megatron_rl.errors import RolloutError
from megatron_rl.ranks import LOOPBACK
from megatron_rl.rollout.sglang.flags import check_memory_saver
from megatron_rl.rollout.sglang.placement import PLACEMENT_SECONDS, Part
from megatron_rl.rollout.sglang.process import ServerProcess, family_of, host_and_port
from megatron_rl.rollout.sglang.server import Server

# Under attention DP, SGLang binds up to 14 ports from that of dist_init_addr on, long after it has started. These lie
# between Ray's ports and those that SGLang picks itself, and the kernel gives none of them to a connection.
_PORT_BLOCKS = range(20_000, 22_000, 16)
_STOP_SECONDS = 30


class _Keeper:
    def __init__(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process; the driver ends this one

    def address(self) -> str:
        return ray.util.get_node_ip_address()

    def claim_ports(self, host: str) -> str:
        """Return the start of a free block. Its last port stays bound, which keeps other keepers out of it."""
        for first in _PORT_BLOCKS:
            with suppress(OSError), ExitStack() as claim:
                self._claim = claim.enter_context(socket.socket(family_of(host)))
                self._claim.bind((host, first + _PORT_BLOCKS.step - 1))
                for port in range(first, first + _PORT_BLOCKS.step - 1):
                    socket.create_server((host, port), family=family_of(host)).close()
                claim.pop_all()
                return host_and_port(host, first)
        raise RolloutError(f"{host} has no {_PORT_BLOCKS.step} free ports in a row from {_PORT_BLOCKS.start} on.")

    def open_store(self, host: str) -> str:
        """The ranks meet here, as under torchrun. A store of SGLang's own would listen on every interface."""
        listener = socket.create_server((host, 0), family=family_of(host))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
        return f"tcp://{host_and_port(host, port)}"

    def start(
        self, python: str | None, flags: dict[str, Any], environment: dict[str, str], host: str, peers: list[str]
    ) -> str:
        # Under attention DP, SGLang's own sockets take pickles, and ask for no key.
        os.environ.setdefault("SGLANG_ZMQ_ALLOWED_PEERS", ",".join({LOOPBACK, *peers}))
        if flags.get("enable_memory_saver"):
            check_memory_saver()
        if gpus := ray.get_gpu_ids():  # Ray may have been told to leave this variable alone
            environment = {**environment, "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
        if host != LOOPBACK:
            environment = {**environment, **gloo_environment(host)}
        self._server = ServerProcess(python, flags, environment, host)
        return self._server.url

    def ask(self, question: str, *arguments: Any) -> Any:
        return getattr(self._server, question)(*arguments)


class Keepers:
    """A `Life`. `access` has the arguments of its `Server`, but for the URL."""

    def __init__(
        self,
        parts: Sequence[Part],
        python: str | None,
        flags: Mapping[str, Any],
        access: Mapping[str, Any],
        startup_timeout: float,
    ) -> None:
        _check_connected()
        self._parts, self._python, self._flags = parts, python, flags
        self._access, self._startup_timeout = access, startup_timeout
        self._actors = [ray.remote(_Keeper).options(**part.options).remote() for part in parts]

    def serve(self) -> Server:
        url, deadline = self._start(), time.monotonic() + self._startup_timeout
        # The other nodes are asked too, since the first would wait for a dead one until the time is up.
        while not all(self._ask("is_ready")):
            if time.monotonic() > deadline:
                what = f"was not ready within startup_timeout={self._startup_timeout:g} s"
                raise RolloutError("\n".join(self._ask("with_log", what)))
            time.sleep(0.25)
        return Server(url=url, **self._access).described()

    def _start(self) -> str:
        asked = [actor.address.remote() for actor in self._actors]
        if ray.wait(asked, num_returns=len(asked), timeout=PLACEMENT_SECONDS)[1]:
            raise RolloutError(f"Ray found no node for a server within {PLACEMENT_SECONDS} s.")
        hosts, first, nodes = _results(asked), self._actors[0], len(asked)
        if len({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}) == 1:
            hosts = [LOOPBACK] * nodes
        [ports] = _results([first.claim_ports.remote(hosts[0] if nodes > 1 else LOOPBACK)])
        flags = {**self._flags, "nnodes": nodes, "dist_init_addr": ports}
        shared = {f"SGLANG_{name.upper()}": self._access[name] for name in ("api_key", "admin_api_key")}
        if nodes > 1:
            [store] = _results([first.open_store.remote(hosts[0])])
            shared |= {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": store, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        starts = [
            actor.start.remote(self._python, flags | {"node_rank": rank}, shared | part.environment, host, hosts)
            for rank, (actor, part, host) in enumerate(zip(self._actors, self._parts, hosts, strict=True))
        ]
        return _results(starts)[0]

    def fault(self) -> str | None:
        try:
            return "\n".join(filter(None, self._ask("fault"))) or None
        except RolloutError as error:
            return str(error)

    def stop(self, *, keep_logs: bool) -> Callable[[], None]:
        stops = [actor.ask.remote("close", keep_logs) for actor in self._actors if ray.is_initialized()]

        def wait() -> None:
            if stops:
                with suppress(ray.exceptions.RayError):  # a server also ends with its keeper
                    ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
                    ray.get(stops, timeout=0)  # Ray prints an error that nobody has fetched
                for actor in self._actors:
                    ray.kill(actor)

        return wait

    def _ask(self, question: str, *arguments: Any) -> list[Any]:
        _check_connected()
        return _results([actor.ask.remote(question, *arguments) for actor in self._actors])


def _check_connected() -> None:
    if not ray.is_initialized():  # a call would start a new Ray
        raise RolloutError("Ray has been shut down.")


def _results(references: list[Any]) -> list[Any]:
    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise RolloutError(f"The Ray actor that keeps a server has been lost: {error}") from None
