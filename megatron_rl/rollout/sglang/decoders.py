"""Decode large replies in other processes: one with routes can be hundreds of megabytes, and stall every request.

A reply is passed on as it arrives, so this process never holds its text. The helpers start when they are first needed,
and end at `close` or with this process. multiprocessing's pools would run the user's main script again, or fork Ray.
"""

import asyncio
import os
import pickle
import re
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from megatron_rl.errors import RolloutError
from megatron_rl.rollout.sglang import decode_script
from megatron_rl.rollout.sglang.decode_script import LENGTH, decode

LARGE_BYTES = 1 << 20  # a smaller reply is decoded in a few milliseconds
_MOST_HELPERS = 8
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


class Decoders:
    """Use it from one event loop."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(min(_MOST_HELPERS, os.cpu_count() or 1))
        self._helpers: set[Process] = set()
        self._idle: list[Process] = []

    async def read(self, chunks: AsyncIterator[bytes]) -> list[dict[str, Any]]:
        """Return what `decode` makes of the chunks, or raise what it raises."""
        start = bytearray()
        async for chunk in chunks:
            start += chunk
            if len(start) >= LARGE_BYTES:
                return await self._read_elsewhere(bytes(start), chunks)
        return decode(bytes(start))

    async def _read_elsewhere(self, start: bytes, rest: AsyncIterator[bytes]) -> list[dict[str, Any]]:
        async with self._slots:
            self._idle = [helper for helper in self._idle if helper.returncode is None]
            helper = self._idle.pop() if self._idle else await _start()
            self._helpers.add(helper)
            try:
                answer = await _ask(helper, start, rest)
            except (ConnectionError, asyncio.IncompleteReadError):
                await helper.communicate()
                raise RolloutError(
                    f"The process that decodes replies ended with status {helper.returncode}. Check the free memory."
                ) from None
            except BaseException:  # it has half a reply
                await self._end(helper)
                raise
            self._idle.append(helper)
        if answer and isinstance(answer[0], str):
            raise ValueError(answer[0])
        return answer

    async def close(self) -> None:
        """Cancel the reads first."""
        for helper in list(self._helpers):  # also one whose read was cancelled a second time, while it was ending
            await self._end(helper)

    async def _end(self, helper: Process) -> None:
        with suppress(ProcessLookupError):
            helper.kill()
        await helper.communicate()  # `wait` would not return while the pipe held something unread
        self._helpers.discard(helper)


async def _start() -> Process:
    # -P keeps the script's folder off the path. A session of its own keeps Ctrl-C for the driver.
    command = [sys.executable, "-P", decode_script.__file__]
    environment = {name: value for name, value in os.environ.items() if not _SECRET.search(name)}
    environment["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for each core
    return await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, env=environment, start_new_session=True
    )


async def _ask(helper: Process, start: bytes, rest: AsyncIterator[bytes]) -> list[Any]:
    requests, answers = helper.stdin, helper.stdout
    assert requests is not None
    assert answers is not None

    async def send(frame: bytes) -> None:
        requests.write(LENGTH.pack(len(frame)) + frame)
        await requests.drain()

    await send(start)
    async for chunk in rest:
        if chunk:
            await send(chunk)
    await send(b"")
    answer = []
    while length := LENGTH.unpack(await answers.readexactly(LENGTH.size))[0]:
        answer.append(pickle.loads(await answers.readexactly(length)))
    return answer
