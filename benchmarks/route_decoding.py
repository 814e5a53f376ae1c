"""Measure how long one full-size reply with routes stalls the event loop, decoded on it and by a helper process.

No CPU server makes such a reply, so another process serves a stored one over loopback. The variants take turns.
"""

import argparse
import asyncio
import base64
import json
import multiprocessing
import statistics
import time
from collections.abc import AsyncIterator
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import torch

from megatron_rl.ranks import LOOPBACK
from megatron_rl.rollout import Completion
from megatron_rl.rollout.sglang.completions import read_completion
from megatron_rl.rollout.sglang.decode_script import decode
from megatron_rl.rollout.sglang.decoders import Decoders
from megatron_rl.rollout.sglang.server import Reader, Server

# One prompt's group in the Qwen3-235B-A22B launcher.
SAMPLES, PROMPT, RESPONSE, LAYERS, TOP_K, EXPERTS = 8, 200, 8192, 94, 8, 128
HERE, HELPER = "on the event loop", "in a helper"
COLUMNS = ("longest stall", "longest stall, CPU", "whole reply", "CPU on the loop")


def make_reply() -> bytes:
    random, completions = np.random.default_rng(0), []
    for _ in range(SAMPLES):
        tokens = random.integers(150_000, size=RESPONSE).tolist()
        routes = random.integers(EXPERTS, size=(PROMPT + RESPONSE - 1, LAYERS, TOP_K), dtype="<i4")
        meta = {
            "finish_reason": {"type": "length"},
            "weight_version": "1",
            "output_token_logprobs": [[-random.random(), token, None] for token in tokens],
            "routed_experts": base64.b64encode(routes.tobytes()).decode(),
        }
        completions.append({"output_ids": tokens, "meta_info": meta})
    return json.dumps(completions).encode()


def serving(reply: bytes) -> HTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(reply)

    return HTTPServer((LOOPBACK, 0), Handler)


async def read_here(chunks: AsyncIterator[bytes]) -> object:
    return decode(b"".join([chunk async for chunk in chunks]))


async def measure(server: Server, read: Reader) -> tuple[list[Completion], tuple[float, ...]]:
    """Return the completions, and the seconds under `COLUMNS`. Other programs barely change the CPU times."""

    async def fetch() -> list[Completion]:
        return [read_completion(server.url, one, PROMPT, (LAYERS, TOP_K)) for one in await server.generate({}, read)]

    task, ticks = asyncio.create_task(fetch()), [(time.perf_counter(), time.thread_time())]
    while not task.done():
        await asyncio.sleep(0.005)
        ticks.append((time.perf_counter(), time.thread_time()))
    gaps = np.diff(ticks, axis=0)
    return task.result(), (*gaps.max(0), *gaps.sum(0))


async def compare(server: Server, repeats: int) -> None:
    decoders = Decoders()
    figures: dict[str, list[tuple[float, ...]]] = {HERE: [], HELPER: []}
    for _ in range(repeats + 1):  # the first warms up
        ours, here = await measure(server, read_here)
        theirs, helped = await measure(server, decoders.read)
        assert all(torch.equal(a.routed_experts, b.routed_experts) for a, b in zip(ours, theirs, strict=True))
        figures[HERE].append(here)
        figures[HELPER].append(helped)
    await decoders.close()
    medians = {name: list(map(statistics.median, zip(*rows[1:], strict=True))) for name, rows in figures.items()}
    medians["ratio"] = [here / helped for here, helped in zip(medians[HERE], medians[HELPER], strict=True)]
    print(f"{'median seconds':20}", *(f"{column:>19}" for column in COLUMNS))
    for name, values in medians.items():
        print(f"{name:20}", *(f"{value:19.3f}" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, reply = parser.parse_args().repeats, make_reply()
    print(f"A reply of {len(reply) / 1e6:.0f} MB")
    with serving(reply) as stored:
        multiprocessing.get_context("fork").Process(target=stored.serve_forever, daemon=True).start()
        asyncio.run(compare(Server(url=f"http://{LOOPBACK}:{stored.server_port}", timeout=60), repeats))


if __name__ == "__main__":
    main()
