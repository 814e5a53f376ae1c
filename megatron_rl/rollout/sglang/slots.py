"""Decide which replica takes each request, and when. Use it from one event loop.

The oldest request goes first. A request with an affinity waits for its own replica, and holds up no other replica.
"""

import asyncio
import heapq
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

_MOST_AFFINITIES = 1 << 17


class _Waiter(NamedTuple):
    ticket: int
    affinity: int | None
    url: "asyncio.Future[str]"


class Slots:
    """Attributes:
    usable: The URLs of the replicas that may be asked.
    failed: Those that are avoided, unless all have failed.
    """

    def __init__(self, urls: list[str], per_replica: int) -> None:
        self.usable, self._per_replica = urls, per_replica
        self.failed: set[str] = set()
        self.is_paused = False
        self._taken: Counter[str] = Counter()
        self._queues: defaultdict[str | None, list[_Waiter]] = defaultdict(list)  # heaps; None is for any replica
        self._homes: OrderedDict[int, str] = OrderedDict()
        self._all_free = asyncio.Event()

    @asynccontextmanager
    async def take(self, ticket: int, affinity: int | None) -> AsyncIterator[str]:
        """Yield a replica's URL. Lower tickets go first, and no two that wait may be equal."""
        url: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._enqueue(_Waiter(ticket, affinity, url))
        self._hand_out()
        try:
            yield await url
        finally:
            if not url.cancelled():
                self._taken[url.result()] -= 1
                self._hand_out()
                if not self._taken.total():
                    self._all_free.set()

    def avoid(self, url: str) -> None:
        if url not in self.failed:
            self.failed.add(url)
            self._enqueue_again()

    async def all_free(self) -> None:
        while self._taken.total():
            self._all_free.clear()
            await self._all_free.wait()

    def start_afresh(self) -> None:
        """After an update no prefix is cached, so each affinity may go where there is most room."""
        self.is_paused = False
        self.failed.clear()
        self._homes.clear()
        self._enqueue_again()
        self._hand_out()

    def _healthy(self) -> list[str]:
        if self.failed.issuperset(self.usable):  # give each another chance
            self.failed.clear()
        return [url for url in self.usable if url not in self.failed]

    def _enqueue(self, waiter: _Waiter) -> None:
        heapq.heappush(self._queues[None if waiter.affinity is None else self._home(waiter.affinity)], waiter)

    def _enqueue_again(self) -> None:
        waiters = sorted(waiter for queue in self._queues.values() for waiter in queue)
        self._queues.clear()
        for waiter in waiters:
            self._enqueue(waiter)

    def _home(self, affinity: int) -> str:
        """A new number goes to the least loaded replica, and among equals to the one that the number points at."""
        healthy = self._healthy()
        if (home := self._homes.pop(affinity, None)) not in healthy:
            first = affinity % len(healthy)
            home = min(healthy[first:] + healthy[:first], key=lambda url: self._taken[url] + len(self._queues[url]))
        assert home
        self._homes[affinity] = home
        if len(self._homes) > _MOST_AFFINITIES:
            self._homes.popitem(last=False)
        return home

    def _hand_out(self) -> None:
        while not self.is_paused and (free := [url for url in self._healthy() if self._taken[url] < self._per_replica]):
            offers = [(self._queues[url], url) for url in free]
            offers.append((self._queues[None], min(free, key=self._taken.__getitem__)))
            if not (offers := [offer for offer in offers if offer[0]]):
                return
            queue, url = min(offers, key=lambda offer: offer[0][0])
            if not (waiter := heapq.heappop(queue)).url.cancelled():
                self._taken[url] += 1
                waiter.url.set_result(url)
