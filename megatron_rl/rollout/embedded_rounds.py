"""Gather the calls of an event loop's coroutines into batches, and decode those in another thread.

If the coroutines await only the engine, timing decides nothing. A loop has one batch at a time. Its coroutines are
woken in the order in which their responses ended, and the loop comes to rest before each next move.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import islice

from megatron_rl.errors import RolloutError
from megatron_rl.rollout.base import Completion
from megatron_rl.rollout.embedded_decoding import Row

Report = Callable[[dict[Row, Completion]], None]
Decode = Callable[[Sequence[Row], Report], None]
_Futures = dict[Row, asyncio.Future[Completion]]
_PASSES_TO_REST = 32  # of the event loop. A result needs two or three to get through each `gather` or `wait_for`.


class Rounds:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="embedded-engine")
        self.loops: dict[asyncio.AbstractEventLoop, _LoopRounds] = {}  # those with work

    async def complete(self, rows: Sequence[Row], decode: Decode) -> list[Completion]:
        """`decode` takes a batch, and reports each row as it ends."""
        loop = asyncio.get_running_loop()
        if loop not in self.loops:
            for closed in [one for one in list(self.loops) if one.is_closed()]:
                self.loops.pop(closed, None)
            self.loops[loop] = _LoopRounds(self, loop, decode)
        futures = [self.loops[loop].add(row) for row in rows]
        try:
            return await asyncio.gather(*futures)
        finally:
            for row, future in zip(rows, futures, strict=True):
                row.is_cancelled = True
                future.cancel()

    def close(self) -> None:
        self.thread.shutdown()


class _LoopRounds:
    """It runs on callbacks, since a task would belong to the first caller, and be cancelled with it."""

    def __init__(self, rounds: Rounds, loop: asyncio.AbstractEventLoop, decode: Decode) -> None:
        self._rounds, self._loop, self._decode_rows, self._context = rounds, loop, decode, Context()
        self._waiting: _Futures = {}
        self._moves: deque[Callable[[], None]] = deque()
        self._passes = 0
        self._queue(self._start_batch)

    def add(self, row: Row) -> "asyncio.Future[Completion]":
        if not self._waiting:  # give the other callers their time, also if a move is left from an earlier call
            self._passes = 0
        self._waiting[row] = self._loop.create_future()
        return self._waiting[row]

    def _queue(self, move: Callable[[], None]) -> None:
        self._moves.append(move)
        if len(self._moves) == 1:
            self._passes = 0
            self._loop.call_soon(self._move_at_rest, context=self._context)

    def _move_at_rest(self) -> None:
        self._passes += 1
        if self._passes == _PASSES_TO_REST:
            self._passes = 0
            self._moves.popleft()()
        if self._moves:
            self._loop.call_soon(self._move_at_rest, context=self._context)

    def _start_batch(self) -> None:
        self._waiting = {row: future for row, future in self._waiting.items() if not future.done()}
        if not self._waiting:
            del self._rounds.loops[self._loop]
            return
        sampling = next(iter(self._waiting)).sampling
        rows = list(islice((row for row in self._waiting if row.sampling == sampling), self._rounds.batch_size))
        batch = {row: self._waiting.pop(row) for row in rows}
        try:
            self._rounds.thread.submit(self._decode, batch)
        except RuntimeError:
            self._post(partial(_fail, batch, RolloutError("The engine has been shut down.")))
            self._post(self._start_batch)

    def _decode(self, batch: _Futures) -> None:
        try:
            self._decode_rows(list(batch), lambda ended: self._post(partial(_answer, batch, ended)))
        except Exception as error:
            self._post(partial(_fail, batch, error))
        self._post(self._start_batch)

    def _post(self, move: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._queue, move, context=self._context)


def _answer(batch: _Futures, ended: dict[Row, Completion]) -> None:
    for row, completion in ended.items():
        if not batch[row].done():
            batch[row].set_result(completion)


def _fail(batch: _Futures, error: Exception) -> None:
    for future in batch.values():
        if not future.done():
            future.set_exception(error)
