"""Keep launched replicas alive: each has a thread that notices its death, and launches it again.

A replica that was launched again is a new server, with a new URL. The engine takes it over at an update.
"""

import atexit
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed, wait
from dataclasses import dataclass, replace
from typing import Any, Protocol

from megatron_rl.background import in_background
from megatron_rl.errors import RolloutError
from megatron_rl.progress import counting
from megatron_rl.rollout.sglang.server import MEMORY, Refused, Server, Silent
from megatron_rl.weights.update import each

_LOG = logging.getLogger(__name__)
_WATCH_SECONDS, _JOIN_SECONDS = 1.0, 10.0
_HUNG_SECONDS = 300.0  # SGLang's own watchdog allows a forward pass as long


class Life(Protocol):
    """A replica's processes."""

    def serve(self) -> Server:
        """Start them, and return the server once it is ready."""

    def fault(self) -> str | None:
        """Say what has ended, if any of them has."""

    def stop(self, *, keep_logs: bool) -> Callable[[], None]:
        """Return a function that waits for their end. Any thread may call it."""


@dataclass(eq=False)
class _Replica:
    """Attributes:
    life: None while it has no processes.
    server: None unless it is ready.
    may_start: Whether the trainer has left its shared GPUs to a start that has not ended yet.
    """

    number: int
    life: Life | None = None
    server: Server | None = None
    relaunches: int = 0
    may_start: bool = False
    fault: str = ""


class Fleet:
    """Args:
        new_life: Is given a replica's number, and how many lives it has had.
        shares_gpus: Whether a replica starts only after `allow_starts`, and then releases its memory.

    Attributes:
        lost: The URLs of the servers that have died or hung. Their processes are ended.
    """

    def __init__(
        self, count: int, new_life: Callable[[int, int], Life], *, max_relaunches: int, shares_gpus: bool
    ) -> None:
        self._new_life, self._max_relaunches, self.shares_gpus = new_life, max_relaunches, shares_gpus
        self._replicas = [_Replica(number) for number in range(count)]
        self.lost: set[str] = set()
        self._is_closed = False
        self._changed = threading.Condition()
        self._threads: list[Future[Any]] = []

    def start(self) -> list[Server]:
        """A failure of this first start is raised at once, since it would most likely come again."""
        atexit.register(self._end_threads)
        starts = []
        for replica in self._replicas:
            replica.life = self._new_life(replica.number, 0)
            starts.append(in_background(replica.life.serve))
        self._threads += starts
        with counting("replicas ready", lambda: sum(start.done() for start in starts), len(starts)):
            for start in as_completed(starts):
                start.result()
        for replica, start in zip(self._replicas, starts, strict=True):
            replica.server = start.result()
            self._threads.append(in_background(self._keep_alive, replica))
        return [start.result() for start in starts]

    @property
    def servers(self) -> Mapping[int, Server]:
        """Those that are ready, by their replica's number."""
        return {replica.number: server for replica in self._replicas if (server := replica.server)}

    @property
    def relaunches(self) -> int:
        return sum(replica.relaunches for replica in self._replicas)

    def is_alive(self, server: Server) -> bool:
        """Ask the server's ranks, which a server answers even while it is paused or has released its memory."""
        if server.url not in self.lost:
            try:
                replace(server, timeout=min(server.timeout, _HUNG_SECONDS)).call("/server_info", admin=False)
            except RolloutError as error:
                self.give_up(server, str(error))
        return server.url not in self.lost

    def outlives(self, server: Server, failure: RolloutError) -> bool:
        """After silence, asking would prove nothing: a server may answer for its ranks, and still generate nothing."""
        if isinstance(failure, Silent):
            self.give_up(server, str(failure))
        return self.is_alive(server)

    def survivors(self, servers: Sequence[Server], action: Callable[[Server], object]) -> list[str]:
        """Return the URLs of those that have done `action`. One that is silent is ended, and so holds no memory."""

        def attempt(server: Server) -> None:
            try:
                action(server)
            except Refused:
                if self.is_alive(server):
                    raise
            except RolloutError as error:
                self.give_up(server, str(error))

        each([server for server in servers if server.url not in self.lost], attempt)
        return [server.url for server in servers if server.url not in self.lost]

    def give_up(self, server: Server, fault: str) -> None:
        """Return once the server's processes have been ended."""
        with self._changed:
            for replica in self._replicas:
                if replica.server and replica.server.url == server.url and not self._is_closed:
                    self.lost.add(server.url)
                    self._end(replica, f"Replica {replica.number}, {server.url}, is lost", fault)

    def allow_starts(self) -> None:
        """The trainer has left the GPUs, and waits for `await_starts` before it returns."""
        with self._changed:
            for replica in self._replicas:
                replica.may_start |= self.shares_gpus and replica.life is None and self._has_lives(replica)
            self._changed.notify_all()

    def await_starts(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or not any(one.may_start for one in self._replicas))

    def await_one(self, timeout: float | None) -> bool:
        """Return whether a replica is ready, and raise if none ever will be.

        Shared GPUs must be free, and are free again once it has returned True.
        """

        def is_settled() -> bool:
            if self._is_closed or not any(one.life or self._has_lives(one) for one in self._replicas):
                raise RolloutError(
                    f"No replica is left, and max_relaunches={self._max_relaunches} allows no further launch. "
                    f"The last fault of replica 0: {self._replicas[0].fault}"
                )
            if any(one.may_start for one in self._replicas):
                return False
            if self.shares_gpus and not self.servers:
                self.allow_starts()
            return bool(self.servers)

        with self._changed:
            return self._changed.wait_for(is_settled, timeout)

    def close(self) -> None:
        atexit.unregister(self._end_threads)
        with self._changed:
            self._is_closed = True
            for finish in [replica.life.stop(keep_logs=False) for replica in self._replicas if replica.life]:
                finish()
        self._end_threads()

    def _end_threads(self) -> None:
        """None may be inside Ray when that shuts down."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        wait(self._threads, _JOIN_SECONDS)

    def _has_lives(self, replica: _Replica) -> bool:
        return replica.relaunches < self._max_relaunches

    def _end(self, replica: _Replica, what: str, fault: str) -> None:
        sequel = "It will be launched again." if self._has_lives(replica) else "max_relaunches allows it no new launch."
        _LOG.warning("%s. %s %s", what, sequel, fault)
        if replica.life:
            replica.life.stop(keep_logs=True)()
        replica.life, replica.server, replica.may_start, replica.fault = None, None, False, fault
        self._changed.notify_all()

    def _keep_alive(self, replica: _Replica) -> None:
        while True:
            with self._changed:
                self._changed.wait(_WATCH_SECONDS)
                life, server = replica.life, replica.server
                if self._is_closed or not (life or self._has_lives(replica)):
                    return
            if life and server:
                if fault := life.fault():
                    self.give_up(server, fault)
            elif replica.may_start or not self.shares_gpus:
                self._relaunch(replica)

    def _relaunch(self, replica: _Replica) -> None:
        try:
            with self._changed:
                if self._is_closed:
                    return
                replica.relaunches += 1
                life = replica.life = self._new_life(replica.number, replica.relaunches)
            server = life.serve()
            if server.url in self.lost:  # the kernel has given out a port again
                raise RolloutError(f"{server.url} is the address of a lost server.")
            if self.shares_gpus:
                server.release(MEMORY)
        except Exception as error:  # whatever it is, nobody may be left waiting for this start
            with self._changed:
                if not self._is_closed:
                    self._end(replica, f"Replica {replica.number} could not be launched again", str(error))
            return
        which = replica.number, server.url, replica.relaunches, self._max_relaunches
        _LOG.warning("Replica %d is back at %s (relaunch %d of %d), and joins at the next weight update.", *which)
        with self._changed:
            replica.server, replica.may_start = server, False
            self._changed.notify_all()
