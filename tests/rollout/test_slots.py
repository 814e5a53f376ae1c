import asyncio
from collections import Counter

from megatron_rl.rollout.sglang.slots import Slots


class Requests:
    """Each keeps its slot until it is cancelled."""

    def __init__(self, urls, per_replica):
        self.slots, self.urls, self.tasks = Slots(list(urls), per_replica), {}, []

    async def start(self, *affinities):
        for affinity in affinities:
            self.tasks.append(asyncio.create_task(self._hold(len(self.tasks), affinity)))
        await self.end()

    async def end(self, *tickets):
        for ticket in tickets:
            self.tasks[ticket].cancel()
        for _ in range(3):
            await asyncio.sleep(0)

    async def _hold(self, ticket, affinity):
        async with self.slots.take(ticket, affinity) as url:
            self.urls[ticket] = url
            await asyncio.Event().wait()


def test_the_limit_is_each_replicas_and_a_full_one_holds_up_no_other():
    async def main():
        requests = Requests("ab", 2)
        await requests.start(0, 0, 0, 0, 1, None, None)
        assert requests.urls == {0: "a", 1: "a", 4: "b", 5: "b"}
        await requests.end(2, 4)
        assert (requests.urls[6], 3 in requests.urls) == ("b", False)
        await requests.end(0)
        assert (requests.urls[3], 2 in requests.urls) == ("a", False)

    asyncio.run(main())


def test_groups_are_balanced_whatever_their_numbers_and_stay_together():
    async def main():
        requests = Requests("abcd", 100)
        await requests.start(*(10**15 + 4 * group for group in range(12) for _ in range(3)))
        assert Counter(requests.urls.values()) == dict.fromkeys("abcd", 9)
        assert all(requests.urls[ticket] == requests.urls[ticket - ticket % 3] for ticket in range(36))

    asyncio.run(main())


def test_those_that_wait_for_a_failed_replica_move_and_the_others_stay():
    async def main():
        requests = Requests("abc", 1)
        await requests.start(0, 1, 2, 0, 2)
        requests.slots.avoid("a")
        await requests.end(0, 1, 2)
        assert (requests.urls[3], requests.urls[4]) == ("b", "c")

    asyncio.run(main())
