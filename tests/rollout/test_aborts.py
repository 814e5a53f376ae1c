"""Aborts as only a server on GPUs has them: with speculative decoding, and under a load that delays its answer."""

import asyncio
import base64
import json
import threading

import numpy as np
import pytest

from megatron_rl.rollout.sglang.decoders import Decoders
from megatron_rl.rollout.sglang.drafts import Draft
from megatron_rl.rollout.sglang.drawing import Drawing, Settings, Weights
from megatron_rl.rollout.sglang.link import Link
from megatron_rl.rollout.sglang.server import Server
from megatron_rl.rollout.stops import StopStrings
from tests.support.servers import listening

PROMPT, END = [3, 4], 9
FACTS = {"incremental_streaming_output": True, "skip_tokenizer_init": True, "enable_deterministic_inference": False}


def event(tokens, before, *, is_last=False):
    meta = {"weight_version": "1", "completion_tokens": before + len(tokens), "finish_reason": None}
    meta["output_token_logprobs"] = [[-token, token, None] for token in tokens]
    if is_last:
        rows = np.arange(len(PROMPT) + before + len(tokens) - 1, dtype="<i4")
        meta |= {"finish_reason": {"type": "abort"}, "routed_experts": base64.b64encode(rows.tobytes()).decode()}
    return b"data: %b\n\n" % json.dumps({"output_ids": tokens, "meta_info": meta}).encode()


@pytest.mark.parametrize(
    ("last_step", "limit", "tokens", "reason"),
    [([7, END, 8], 100, [5, 6, 7, END], "stop"), ([7, 8, END], 4, [5, 6, 7, 8], "length")],
)
def test_an_abort_that_is_answered_late_loses_no_token_and_keeps_none_past_the_end(last_step, limit, tokens, reason):
    asked, aborted, heard = threading.Event(), threading.Event(), threading.Semaphore(0)

    def stream():
        yield event([5], 0)
        assert asked.wait(60)
        yield event([6], 1)
        assert aborted.wait(60)
        yield event(last_step, 2, is_last=True)

    def respond(request, body):
        if request.path == "/generate":
            return 200, stream()
        if asked.is_set():
            aborted.set()
            return 200, ""
        asked.set()
        assert heard.acquire(timeout=60)
        return None

    async def decode(chunks):
        found = await Decoders().read(chunks)
        heard.release()
        return found

    async def main(url):
        link = Link(Server(url=url, timeout=60, facts=FACTS))
        stops = {"stop_token_ids": [END], "ending_tokens": {END}, "stop": ()}
        settings = Settings(
            temperature=1, truncation=None, return_routes=True, weights=lambda: Weights(1, None), decode=decode, **stops
        )
        draft = Draft(PROMPT, StopStrings("").matchers(None), (1, 1), 0)
        drawing = asyncio.create_task(Drawing([draft], limit, settings)(link))
        assert await asyncio.to_thread(heard.acquire, timeout=60)
        link.is_interrupted = True
        await link.interrupt()
        aborted.set()
        return await drawing

    with listening(respond) as url:
        [drawn] = asyncio.run(main(url))
    assert (drawn.tokens, drawn.logprobs, drawn.stop_reason) == (tokens, [-token for token in tokens], reason)
    assert drawn.routed_experts.flatten().tolist() == list(range(len(PROMPT) + len(tokens) - 1))
