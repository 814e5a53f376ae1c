"""Share requests among the servers of one model, and take a failed one's requests to the others.

All requests run on an event loop of this object's own, so callers may be on any thread or loop.
"""

import asyncio
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Annotated, Any, TypeVar

import httpx
from pydantic import AfterValidator, Field

from megatron_rl.config import Section
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.rollout.sglang.decoders import Decoders
from megatron_rl.rollout.sglang.server import Refused, Server
from megatron_rl.weights.update import each

T = TypeVar("T")
Ask = Callable[[Server], Coroutine[Any, Any, T]]
MAX_REPLICAS = 4096
_LONGEST_PAUSE = 30.0
_LOG = logging.getLogger(__name__)


class RequestOptions(Section):
    retries: int = Field(default=3, ge=0, le=1000)
    """How many times a failed request is sent again, to another replica if there is one."""
    max_requests: int = Field(default=512, gt=0, le=1_000_000)
    """The most requests in flight, over all replicas. A prompt with all its samples is one request."""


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
    usable: The URLs of the servers that may be asked.
    decoders: For the requests to use. They end with the loop.
    """

    def __init__(self, servers: list[Server], options: RequestOptions) -> None:
        self.servers, self.usable = servers, [server.url for server in servers]
        self._options, self.decoders = options, Decoders()
        self._failed: set[str] = set()
        self._load: Counter[str] = Counter()
        self._slots, self._entry = asyncio.Semaphore(options.max_requests), asyncio.Lock()
        self._running: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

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
        async with self._entry:
            tasks = [asyncio.create_task(self._retry(ask, affinity)) for ask in asks]
            self._running.update(tasks)
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()  # the server aborts a request whose connection closes
            self._running.difference_update(tasks)

    async def _retry(self, ask: Ask[T], affinity: int | None) -> T:
        attempt = 0
        async with self._slots:
            while True:
                server = self._choose(affinity)
                self._load[server.url] += 1
                try:
                    return await ask(server)
                except RolloutError as error:
                    hopeless = isinstance(error, Refused) and error.status < 500 and error.status != 429
                    if hopeless or attempt == self._options.retries:
                        raise
                    if server.url not in self._failed:
                        _LOG.warning("%s Its requests are sent again, to other replicas if there are any.", error)
                    self._failed.add(server.url)
                finally:
                    self._load[server.url] -= 1
                if self._failed.issuperset(self.usable):
                    await asyncio.sleep(min(0.25 * 2**attempt, _LONGEST_PAUSE))
                attempt += 1

    def _choose(self, affinity: int | None) -> Server:
        usable = [server for server in self.servers if server.url in self.usable]
        healthy = [server for server in usable if server.url not in self._failed]
        if healthy and affinity is not None:
            return healthy[affinity % len(healthy)]
        if not healthy:  # give each another chance
            self._failed.clear()
        return min(healthy or usable, key=lambda server: self._load[server.url])

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wait for the batches in flight, and keep new ones waiting for the length of the block."""

        async def drain() -> None:
            await self._entry.acquire()
            if self._running:
                await asyncio.wait(self._running)

        self._check_open()
        try:
            asyncio.run_coroutine_threadsafe(drain(), self._loop).result()
            yield
            self._failed.clear()
        finally:
            self._loop.call_soon_threadsafe(self._entry.release)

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
