"""Measure the driver's CPU time for many long streams from SGLang, without routes.

No CPU server makes such streams, so another process plays a stored one over loopback, an event at a time.
"""

import argparse
import asyncio
import multiprocessing
import socket
import time

from benchmarks.route_decoding import drawing, link_to, make_events
from megatron_rl.ranks import LOOPBACK
from megatron_rl.rollout.sglang.decoders import Decoders


async def play(listener: socket.socket, events: list[bytes], pause: float) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for event in events:
            await asyncio.sleep(pause)
            writer.write(b"%x\r\n%b\r\n" % (len(event), event))
        await reader.read()

    await (await asyncio.start_server(answer, sock=listener, backlog=4096)).serve_forever()


async def read(port: int, streams: int, tokens: int) -> None:
    link, decoders = link_to(port), Decoders()
    groups = await asyncio.gather(*(drawing(1, tokens, None, decoders.read)(link) for _ in range(streams)))
    assert all(len(drawn.tokens) == tokens for [drawn] in groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=32_768, help="a multiple of 256")
    options = parser.parse_args()
    events, pause = make_events(options.tokens), options.streams / 1000  # so that events are not read together
    with socket.create_server((LOOPBACK, 0), backlog=4096) as listener:
        player = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(play(listener, events, pause)), daemon=True
        )
        player.start()
        started = time.process_time()
        asyncio.run(read(listener.getsockname()[1], options.streams, options.tokens))
        seconds = (time.process_time() - started) / options.streams
    print(f"{1e6 * seconds / len(events):.0f} us of CPU an event, and {1e6 * seconds / options.tokens:.2f} us a token")


if __name__ == "__main__":
    main()
