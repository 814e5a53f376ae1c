"""Share requests among the servers of one model, and take a failed one's requests to the others.

All requests run on an event loop of this object's own, so callers may be on any thread or loop.
"""

import asyncio
import itertools
import logging
import os
import resource
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence, Set
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Annotated, Any, TypeVar

import httpx
from pydantic import AfterValidator, Field

from megatron_rl.background import in_background
from megatron_rl.config import Section
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.rollout.sglang.decoders import Decoders
from megatron_rl.rollout.sglang.fleet import Fleet
from megatron_rl.rollout.sglang.link import Interrupted, Link
from megatron_rl.rollout.sglang.server import Refused, Server
from megatron_rl.rollout.sglang.slots import Slots
from megatron_rl.weights import sender
from megatron_rl.weights.update import each

T = TypeVar("T")
Ask = Callable[[Link], Coroutine[Any, Any, T]]
MAX_REPLICAS = 4096
_LONGEST_PAUSE, _POLL_SECONDS = 30.0, 0.25
_LOG = logging.getLogger(__name__)


class RequestOptions(Section):
    retries: int = Field(default=3, ge=0, le=1000)
    """How many times a failed request is sent again, to another replica if there is one."""
    max_requests: int = Field(default=512, gt=0, le=1_000_000)
    """The most requests in flight on each replica. A prompt with all its samples is one request."""


def check_url(url: str) -> str:
    """A URL is saved and shown, so it may hold no secret. One that is refused is never quoted."""
    if set(str(url)) & set("@?#;"):
        raise InputError(
            "A server's URL is saved and shown, so it may have no user name, password or query. Put the key in "
            "$SGLANG_API_KEY, or a teacher's in $SGLANG_TEACHER_API_KEY."
        )
    with suppress(httpx.InvalidURL, TypeError, ValueError):
        parts = httpx.URL(url)
        if parts.scheme in ("http", "https") and parts.host and 0 <= (parts.port or 0) < 1 << 16 and " " not in url:
            return url
    raise InputError("A server's URL must be an address such as 'http://127.0.0.1:30000'.")


ServerURL = Annotated[str, AfterValidator(check_url)]


def find_key(name: str, given: str | None, variable: str) -> str | None:
    key = given or os.environ.get(variable)
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):  # httpx's error would quote it
        where = name if given else f"${variable}"
        raise InputError(f"{where} has a line break, a space at one end, or a character that is not ASCII.")
    return key


def connect(url: str | Sequence[str], api_key: str | None, admin_api_key: str | None, timeout: float) -> list[Server]:
    """Describe the servers of a rollout engine. A key that is None comes from its variable."""
    return describe(
        url,
        timeout=timeout,
        api_key=find_key("api_key", api_key, "SGLANG_API_KEY"),
        admin_api_key=find_key("admin_api_key", admin_api_key, "SGLANG_ADMIN_API_KEY"),
    )


def describe(url: str | Sequence[str], **access: Any) -> list[Server]:
    """`access` has the other arguments of each `Server`."""
    urls = [check_url(one).rstrip("/") for one in ([url] if isinstance(url, str) else url)]
    if not 0 < len(urls) <= MAX_REPLICAS or len(set(urls)) < len(urls):
        raise InputError(f"Give from 1 to {MAX_REPLICAS:,} URLs of servers, and none of them twice.")
    return each([Server(url=one, **access) for one in urls], Server.described)


class Replicas:
    """Attributes:
    decoders: For the requests to use. They end with the loop.
    fleet: What keeps the servers alive, if they were launched.
    waits_for_update: Whether requests wait while `is_stranded`. Otherwise they fail.
    """

    def __init__(self, servers: list[Server], options: RequestOptions) -> None:
        self.servers, self._links = servers, {server.url: Link(server, lambda: self.lost) for server in servers}
        self._options, self.decoders = options, Decoders()
        self.fleet: Fleet | None = None
        self.waits_for_update = False
        self._examinations: dict[str, Future[bool]] = {}
        self._slots, self._tickets = Slots(list(self._links), options.max_requests), itertools.count()
        _allow_sockets(2 * options.max_requests * len(servers))  # an interrupted group may go on in two parts
        self._holding, self._is_held = threading.RLock(), False
        self._entry = asyncio.Event()
        self._entry.set()
        self._retry_timer: asyncio.TimerHandle | None = None
        self._running: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def usable(self) -> list[str]:
        """The URLs of the servers that may be asked. Set it only inside `held`."""
        return self._slots.usable

    @usable.setter
    def usable(self, urls: list[str]) -> None:
        self._slots.usable = urls

    @property
    def lost(self) -> Set[str]:
        return self.fleet.lost if self.fleet else frozenset()

    @property
    def is_stranded(self) -> bool:
        """Whether all the servers that held the weights are lost."""
        return all(url in self.lost for url in self.usable)

    def exchange(self, at: int, server: Server) -> None:
        """Put a server in the place of a lost one, inside `held`. It is not yet usable."""
        # The lost one's link stays, as its URL may still be in `usable`.
        link = self._links[server.url] = Link(server, lambda: self.lost)
        link.interruptions = self._links[self.servers[at].url].interruptions
        self.servers[at] = server

    def ask_all(self, asks: Sequence[Ask[T]]) -> list[T]:
        """The first request to fail for good ends the others."""
        future = self.submit(asks)
        try:
            return future.result()
        finally:
            future.cancel()

    def submit(self, asks: Sequence[Ask[T]], affinity: int | None = None) -> "Future[list[T]]":
        self._check_open()
        return asyncio.run_coroutine_threadsafe(self._batch(asks, affinity), self._loop)

    async def _batch(self, asks: Sequence[Ask[T]], affinity: int | None) -> list[T]:
        while not self._entry.is_set():
            await self._entry.wait()
        tasks = [asyncio.create_task(self._retry(ask, affinity)) for ask in asks]
        self._running.update(tasks)
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            self._running.difference_update(tasks)

    async def _retry(self, ask: Ask[T], affinity: int | None) -> T:
        ticket, attempt, slots = next(self._tickets), 0, self._slots
        while True:
            await self._await_replica()
            async with slots.take(ticket, affinity) as url:
                if url in self.lost:
                    slots.avoid(url)
                    continue
                try:
                    return await ask(self._links[url])
                except Interrupted:
                    continue
                except RolloutError as error:
                    if isinstance(error, Refused) and error.status < 500 and error.status != 429:
                        raise
                    failure, is_news = error, url not in slots.failed
                    is_last = slots.failed.union([url]).issuperset(slots.usable)
                    slots.avoid(url)
            if await self._has_died(url, failure):  # this costs no attempt, since a replica has only so many lives
                continue
            if attempt == self._options.retries:
                raise failure
            if is_news:
                _LOG.warning("%s Its requests are sent again, to other replicas if there are any.", failure)
            if is_last:
                await asyncio.sleep(min(0.25 * 2**attempt, _LONGEST_PAUSE))
            attempt += 1

    async def _await_replica(self) -> None:
        while self.is_stranded:
            if not self.waits_for_update:
                raise RolloutError(
                    "Every replica that held the weights has died. Call update_weights(), which fills a new one."
                )
            await asyncio.sleep(_POLL_SECONDS)

    async def _has_died(self, url: str, failure: RolloutError) -> bool:
        if self.fleet is None:
            return False
        if url not in self._examinations or self._examinations[url].done():
            self._examinations[url] = in_background(self.fleet.outlives, self._links[url].server, failure)
        examination = self._examinations[url]
        while not examination.done():  # it may outlast the loop, and so must not call back into it
            await asyncio.sleep(_POLL_SECONDS)
        return not examination.result()

    @contextmanager
    def held(self, interrupt: bool = False, has_failed: Callable[[], bool] = bool) -> Iterator[None]:
        """Wait for the batches in flight, and keep new ones waiting for the length of the block. It may be nested.

        Args:
            interrupt: Cut the requests in flight short. They go on after the block.
            has_failed: Whether the servers are unusable. If an interruption leaves them so, requests wait for a retry.
        """
        with self._holding:
            if self._is_held:
                yield
                return
            self._check_open()
            self._is_held, holding = True, asyncio.run_coroutine_threadsafe(self._hold(interrupt), self._loop)
            try:
                holding.result()
                yield
            finally:
                self._is_held = False
                holding.cancel()
                asyncio.run_coroutine_threadsafe(self._release(interrupt and has_failed()), self._loop)

    async def _hold(self, interrupt: bool) -> None:
        self._entry.clear()
        if self._retry_timer:
            self._retry_timer.cancel()
        while running := [task for task in self._running if not task.done()]:
            if interrupt or self._slots.is_paused or (self.waits_for_update and self.is_stranded):
                break
            await asyncio.wait(running, timeout=_POLL_SECONDS)
        self._slots.is_paused = True
        for link in self._links.values():
            link.is_interrupted = True
        await asyncio.gather(*(link.interrupt() for link in self._links.values()))
        await self._slots.all_free()

    async def _release(self, expects_retry: bool) -> None:
        for link in self._links.values():
            link.is_interrupted, link.interruptions = False, link.interruptions + 1
        self._entry.set()
        if expects_retry:
            self._retry_timer = self._loop.call_later(sender.RETRY_SECONDS, self._slots.start_afresh)
        else:
            self._slots.start_afresh()

    def _check_open(self) -> None:
        if self._loop.is_closed():
            raise InputError("The engine has been shut down.")

    def close(self) -> None:
        async def cancel() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self.decoders.close()

        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(cancel(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


def _allow_sockets(count: int) -> None:
    """The usual limit of 1,024 open files is less than two replicas' requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count + 1024, hard)), hard))
