"""The web server that all of a process's episodes share. Each has a secret path, which is never logged.

It runs on a thread and an event loop of its own, so a client may block its caller's loop.
"""

import asyncio
import logging
import os
import resource
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from megatron_rl.errors import InputError
from megatron_rl.rollout.chat.protocol import Answer, ApiError, event
from megatron_rl.rollout.chat.session import Session

KEEP_ALIVE_SECONDS = 5.0
_STARTING = threading.Lock()


@contextmanager
def serving(session: Session, host: str) -> Iterator[str]:
    """Yield the session's base URL."""
    with _STARTING:
        server = _server(host, os.getpid())  # a forked process has no thread of its parent's
    secret = secrets.token_urlsafe(24)
    server.sessions[secret] = session
    try:
        yield f"{server.url}/{secret}/v1"
    finally:
        del server.sessions[secret]
        session.close()


@cache
def _server(host: str, pid: int) -> "_Server":
    return _Server(host)


class _Server:
    def __init__(self, host: str) -> None:
        self.sessions: dict[str, Session] = {}
        # Each waiting request holds a socket, and one more if its client is in this process.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        try:
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise InputError(f"host={host!r} is no address of this machine to listen on: {error}") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{listener.getsockname()[1]}"
        routes = [
            Route("/{secret}/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/{secret}/v1/models", self._models),
        ]
        app = Starlette(
            routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _refuse)
        )
        # Clients give up an idle connection first, so none sends a request on one that is just being closed.
        options: dict[str, Any] = {"timeout_keep_alive": 120, "backlog": 65_535, "lifespan": "off", "ws": "none"}
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, **options))
        thread = threading.Thread(target=server.run, args=([listener],), name="chat-server", daemon=True)
        # Every uvicorn server of a process has this one logger, and the last to start decides whether it is on.
        logging.getLogger("uvicorn.access").addFilter(lambda _: threading.current_thread() is not thread)
        thread.start()

    def _session(self, request: Request) -> Session:
        if (session := self.sessions.get(request.path_params["secret"])) is None:
            raise ApiError.no_episode()
        return session

    async def _models(self, request: Request) -> Response:
        self._session(request)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "megatron-rl"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        session = self._session(request)
        job = await session.prepare(await request.body())
        task = session.start(job)
        # After the body, the only message is that the client has left, or that the response is complete.
        departure = asyncio.ensure_future(request.receive())
        departure.add_done_callback(lambda _: task.cancel())
        task.add_done_callback(lambda _: departure.cancel())
        if job.request.stream:
            return StreamingResponse(_events(task), media_type="text/event-stream")
        await asyncio.wait([task])
        return JSONResponse(_result(task).whole())


def _result(task: "asyncio.Task[Answer]") -> Answer:
    if task.cancelled():
        raise ApiError.no_episode()
    return task.result()


async def _events(task: "asyncio.Task[Answer]") -> AsyncIterator[str]:
    """Engines return a turn whole, so comments keep the connection alive until then."""
    while not (await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS))[0]:
        yield ": generating\n\n"
    try:
        yield "".join(_result(task).events())
    except ApiError as error:
        yield event(error.body)


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, ApiError):
        status = error.status_code if isinstance(error, HTTPException) else 400
        error = ApiError("An episode's URL offers only POST /chat/completions and GET /models.", status=status)
    return JSONResponse(error.body, error.status, {"x-should-retry": "false"})
