"""The requests to one server, on an event loop. A request fails on silence, however long its whole reply takes.

A request may also be silent because it is queued or was retracted. So it keeps waiting for as long as the server both
holds requests and makes progress.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from megatron_rl.errors import RolloutError
from megatron_rl.rollout.sglang.server import Server

Reader = Callable[[AsyncIterator[bytes]], Awaitable[Any]]
_ABORT_SECONDS = 0.25  # a few steps of decoding
_HEALTH_SECONDS = 2.0  # SGLang takes a second to say that it is healthy
_LOST_SECONDS = 5.0


class Interrupted(Exception):
    """A weight update has cut a request short, which is no failure."""


@dataclass(eq=False)
class _Request:
    heard: float = field(default_factory=time.monotonic)
    has_begun: bool = False


class Link:
    """Args:
        lost: Returns the URLs of the servers that are known to be dead. A machine that fails closes no connection.

    Attributes:
        is_interrupted: Whether an update waits for this server's requests to end.
        interruptions: How many are over. The weights may have changed in each.
    """

    def __init__(self, server: Server, lost: Callable[[], Set[str]] = frozenset) -> None:
        self.server, self.is_interrupted, self.interruptions, self._lost = server, False, 0, lost
        self._requests: dict[_Request, asyncio.Task[Any]] = {}
        self._heard = -math.inf
        self._check: asyncio.Task[bool] | None = None

    async def generate(self, body: dict[str, Any], read: Reader | None = None) -> Any:
        """Args:
        read: Decodes a successful reply as it arrives, or raises `ValueError`.
        """
        request = _Request()
        task = self._requests[request] = asyncio.create_task(self._post(request, body, read))
        try:
            while not task.done():
                if self.server.url in self._lost():
                    raise RolloutError(f"{self.server.url} is lost.")
                if (left := request.heard + self.server.timeout - time.monotonic()) > 0:
                    await asyncio.wait([task], timeout=min(left, self.server.timeout, _LOST_SECONDS))
                elif await self._is_working():
                    request.heard = max(request.heard, time.monotonic())
                elif not task.done() and request.heard + self.server.timeout < time.monotonic():
                    silence = self.server.unanswered("/generate", httpx.ReadTimeout("silence"))
                    is_busy = time.monotonic() - self._heard < self.server.timeout / 2
                    raise RolloutError(str(silence)) if is_busy else silence  # `Silent` would have the server ended
            if task.cancelled():
                raise Interrupted
            return task.result()
        finally:
            del self._requests[request]
            task.cancel()  # the server aborts a request whose connection closes

    async def _post(self, request: _Request, body: dict[str, Any], read: Reader | None) -> Any:
        server = self.server
        # A client for each request: httpx's pool takes quadratic time in the number of requests in flight.
        try:
            async with httpx.AsyncClient(**server.client_options(admin=False)) as client:
                patient = httpx.Timeout(**client.timeout.as_dict() | {"read": None})
                async with client.stream("POST", "/generate", json=body, timeout=patient) as reply:
                    if read is None or not reply.is_success:
                        await reply.aread()
                        self._heard = time.monotonic()
                        return server.read(reply, admin=False)
                    try:
                        return await read(self._chunks(request, reply))
                    except ValueError as error:
                        said = server.quote(error)
                        raise RolloutError(f"{server.url} gave a reply that cannot be read: {said}") from None
        except httpx.RequestError as error:
            raise server.unanswered("/generate", error) from None

    async def _chunks(self, request: _Request, reply: httpx.Response) -> AsyncIterator[bytes]:
        async for chunk in reply.aiter_bytes():
            request.has_begun, request.heard, self._heard = True, math.inf, time.monotonic()
            yield chunk  # the reader's time is not the server's
            request.heard = time.monotonic()

    async def _is_working(self) -> bool:
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._check_working())
        return await asyncio.shield(self._check)

    async def _check_working(self) -> bool:
        server = self.server
        try:
            loads = (await _call(server.briefly(), "/v1/loads?include=core", admin=False))["loads"]
            if not any(load["num_running_reqs"] or load["num_waiting_reqs"] for load in loads):
                return False
            if self._heard + server.timeout < time.monotonic():  # it may be busy with another client, or hang
                await _call(replace(server, timeout=server.timeout + _HEALTH_SECONDS), "/health_generate", admin=False)
        except (RolloutError, LookupError, TypeError):
            return False
        return True

    async def abort(self, rid: str) -> None:
        """The request then ends with its last event, which has its routes."""
        await _call(self.server, "/abort_request", {"rid": rid})

    async def interrupt(self) -> None:
        """Have each request end soon: with its last event, or else by raising `Interrupted`."""
        requests = dict(self._requests)
        try:
            if requests:
                await self._abort_all()
                await asyncio.wait(requests.values(), timeout=_ABORT_SECONDS)
            # An abort misses a request that is on its way to the server. That one has no token yet, or has begun since.
            for request, task in requests.items():
                if not request.has_begun:
                    task.cancel()
            if any(request.has_begun and not task.done() for request, task in requests.items()):
                await self._abort_all()
        except RolloutError:  # the update finds out what is wrong with this server
            for task in self._requests.values():
                task.cancel()

    async def _abort_all(self) -> None:
        asked = time.monotonic()
        try:
            await _call(self.server.briefly(), "/abort_request", {"abort_all": True})
        except RolloutError:
            if self._heard < asked:
                raise
            # It is alive, and may be busy with gigabytes of routes. Giving up would lose those, and their tokens.
            await _call(self.server, "/abort_request", {"abort_all": True})


async def _call(server: Server, route: str, body: Any = None, *, admin: bool = True) -> Any:
    try:
        async with httpx.AsyncClient(**server.client_options(admin)) as client:
            return server.read(await client.request("GET" if body is None else "POST", route, json=body), admin)
    except httpx.RequestError as error:
        raise server.unanswered(route, error) from None
