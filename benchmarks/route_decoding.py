"""Measure how long one full-size stream with routes stalls the event loop, decoded on it and by a helper process.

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
from typing import Any

import numpy as np
import torch

from megatron_rl.ranks import LOOPBACK
from megatron_rl.rollout import Completion
from megatron_rl.rollout.sglang.decode_script import decode
from megatron_rl.rollout.sglang.decoders import Decoders
from megatron_rl.rollout.sglang.drafts import Draft
from megatron_rl.rollout.sglang.drawing import Drawing, Settings, Weights
from megatron_rl.rollout.sglang.events import Decode
from megatron_rl.rollout.sglang.link import Link
from megatron_rl.rollout.sglang.server import Server
from megatron_rl.rollout.stops import StopStrings

# One prompt's group in the Qwen3-235B-A22B launcher.
SAMPLES, PROMPT, RESPONSE, LAYERS, TOP_K, EXPERTS = 8, 200, 8192, 94, 8, 128
EVENT_TOKENS = 256
HERE, HELPER = "on the event loop", "in a helper"
COLUMNS = ("longest stall", "longest stall, CPU", "whole reply", "CPU on the loop")


def make_events(length: int, index: int = 0, routes: bytes = b"") -> list[bytes]:
    """One sample's, as a server with --incremental-streaming-output sends them."""
    random, events = np.random.default_rng(index), []
    for end in range(EVENT_TOKENS, length + 1, EVENT_TOKENS):
        tokens = random.integers(150_000, size=EVENT_TOKENS).tolist()
        meta = {
            "finish_reason": {"type": "length"} if end == length else None,
            "weight_version": "1",
            "completion_tokens": end,
            "output_token_logprobs": [[-random.random(), token, None] for token in tokens],
            "routed_experts": base64.b64encode(routes).decode() if end == length else None,
        }
        events.append(b"data: %b\n\n" % json.dumps({"output_ids": tokens, "meta_info": meta, "index": index}).encode())
    return events


def make_reply() -> bytes:
    random, shape = np.random.default_rng(0), (PROMPT + RESPONSE - 1, LAYERS, TOP_K)
    routes = (random.integers(EXPERTS, size=shape, dtype="<i4").tobytes() for _ in range(SAMPLES))
    samples = [make_events(RESPONSE, index, one) for index, one in enumerate(routes)]
    return b"".join(event for together in zip(*samples, strict=True) for event in together)


def link_to(port: int) -> Link:
    facts = {
        "incremental_streaming_output": True,
        "skip_tokenizer_init": False,
        "enable_deterministic_inference": False,
    }
    return Link(Server(url=f"http://{LOOPBACK}:{port}", timeout=600, facts=facts))


def drawing(samples: int, length: int, routes: tuple[int, int] | None, read: Decode) -> Drawing:
    settings = Settings(
        temperature=1.0,
        truncation=None,
        stop_token_ids=[],
        ending_tokens=set(),
        stop=(),
        return_routes=bool(routes),
        weights=lambda: Weights(1, None),
        decode=read,
    )
    drafts = [Draft([0] * PROMPT, StopStrings("").matchers(None), routes, 0) for _ in range(samples)]
    return Drawing(drafts, length, settings)


def serving(reply: bytes) -> HTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(reply)

    return HTTPServer((LOOPBACK, 0), Handler)


async def read_here(chunks: AsyncIterator[bytes]) -> list[dict[str, Any]]:
    return decode(b"".join([chunk async for chunk in chunks]))


async def measure(link: Link, read: Decode) -> tuple[list[Completion], tuple[float, ...]]:
    """Return the completions, and the seconds under `COLUMNS`. Other programs barely change the CPU times."""
    task = asyncio.create_task(drawing(SAMPLES, RESPONSE, (LAYERS, TOP_K), read)(link))
    ticks = [(time.perf_counter(), time.thread_time())]
    while not task.done():
        await asyncio.sleep(0.005)
        ticks.append((time.perf_counter(), time.thread_time()))
    gaps = np.diff(ticks, axis=0)
    return task.result(), (*gaps.max(0), *gaps.sum(0))


async def compare(link: Link, repeats: int) -> None:
    decoders = Decoders()
    figures: dict[str, list[tuple[float, ...]]] = {HERE: [], HELPER: []}
    for _ in range(repeats + 1):  # the first warms up
        ours, here = await measure(link, read_here)
        theirs, helped = await measure(link, decoders.read)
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
        asyncio.run(compare(link_to(stored.server_port), repeats))


if __name__ == "__main__":
    main()
