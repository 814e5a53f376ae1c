"""Read a streamed reply of /generate: server-sent events, each on a line of its own."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

Decode = Callable[[AsyncIterator[bytes]], Awaitable[list[dict[str, Any]]]]
_FIELD, _END = b"data:", b"[DONE]"


class Events:
    """An event is passed to `decode` as it arrives, since the last one of a sample has all its routes."""

    def __init__(self, chunks: AsyncIterator[bytes], decode: Decode) -> None:
        self._chunks, self._decode = chunks, decode
        self._buffer, self._at = b"", 0

    async def next(self) -> list[dict[str, Any]] | None:
        """Return what `decode` makes of the next event, or None at the end of the reply."""
        while await self._fill(len(_FIELD) + 1 + len(_END)):
            if self._buffer[self._at] in b"\r\n":
                self._at += 1
                continue
            self._at += len(_FIELD) * self._buffer.startswith(_FIELD, self._at)
            if self._buffer[self._at : self._at + 1 + len(_END)].lstrip().startswith(_END):
                return None
            return await self._decode(self._rest_of_line())
        return None

    async def _fill(self, count: int) -> bool:
        """Read until the buffer has `count` bytes, or the reply ends. Return whether it has any."""
        while len(self._buffer) - self._at < count and (chunk := await anext(self._chunks, None)) is not None:
            self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return self._at < len(self._buffer)

    async def _rest_of_line(self) -> AsyncIterator[bytes]:
        while await self._fill(1):
            start, end = self._at, self._buffer.find(b"\n", self._at)
            self._at = len(self._buffer) if end < 0 else end
            yield self._buffer[start : self._at]
            if end >= 0:
                return
