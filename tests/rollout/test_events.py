import asyncio
import json

import pytest

from megatron_rl.rollout.sglang.events import Events

SENT = [{"text": "data: [DONE]\n"}, [1], {"long": "x" * 100}]


@pytest.mark.parametrize("size", [1, 2, 7, 13, 1000])
@pytest.mark.parametrize("end", [b"data: [DONE]\n\n", b""])
def test_events_are_whole_however_the_network_cuts_them(size, end):
    whole = b"".join(b"data: %b\n\n" % json.dumps(one).encode() for one in SENT) + end

    async def chunks():
        for start in range(0, len(whole), size):
            yield whole[start : start + size]

    async def decode(parts):
        return json.loads(b"".join([part async for part in parts]))

    async def main():
        events = Events(chunks(), decode)
        return [await events.next() for _ in range(len(SENT) + 1)]

    assert asyncio.run(main()) == [*SENT, None]
