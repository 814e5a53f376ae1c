"""Streams from real servers: interruptions, stop strings, silence, and what crosses the wire.

The MoE's server streams increments and has no tokenizer. The others repeat the response in each event.
"""

import asyncio
import base64
import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from megatron_rl import InputError, MegatronWorker, RolloutError
from megatron_rl.rollout import Episode, Truncation
from tests.support import reference
from tests.support.interruptions import assert_each_token_is_of_its_version, slow_down, stalling, train
from tests.support.servers import engine, proxy
from tests.support.workers import config

pytestmark = pytest.mark.sglang
PROMPT, LIMIT = [3, 4, 5, 6, 7], 40
ENDLESS = {"max_new_tokens": LIMIT, "stop_token_ids": []}


def tokens_drawn(events):
    """By the server's own count, over all streams."""
    found = (json.loads(line[5:]) for line in events if line.startswith(b"data: {"))
    return sum(meta["completion_tokens"] for event in found if (meta := event["meta_info"])["finish_reason"])


def every_token(route, body):
    if route == "/generate":
        given = body["sampling_params"]
        for params in [given] if isinstance(given, dict) else given:
            params["stream_interval"] = 1


@pytest.mark.parametrize(("name", "mode"), [("moe", "in_place"), ("moe", "retract"), ("llama3-tied", "in_place")])
def test_updates_in_mid_generation_lose_no_token_and_each_token_is_of_its_version(
    restored, monkeypatch, tmp_path, name, mode
):
    """The second prompt waits for a slot until the first has ended. The dense model gets an adapter alone."""
    server, is_moe = restored(name), name == "moe"
    models, meddle = {0: reference.load(server.model)}, {"meddle": every_token} if mode == "retract" else {}
    sections = {} if is_moe else {"lora": {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]}}
    with (
        MegatronWorker(config(server.model, optimizer={"lr": 0.02}, **sections)) as worker,
        stalling(server, monkeypatch, max_requests=1, **meddle) as run,
    ):
        tokens, prompts = 3 if mode == "retract" else 1, [PROMPT, [8]]
        options = {"samples_per_prompt": 3, "max_new_tokens": [LIMIT, 2], "stop_token_ids": [], "return_routes": is_moe}
        models[1], freeze = train(worker, tmp_path), run.stall(3, mode, tokens)
        drawing = run.pool.submit(run.engine.generate, prompts, **options)
        freeze()
        with run.engine._held(interrupt=True):  # so that the next stall is ready before the requests go on
            worker.update_weights(run.engine, adapter_only=not is_moe, interrupt=True)
            freeze = run.stall(3, mode, tokens)
        freeze()
        models[2] = train(worker, tmp_path)
        worker.update_weights(run.engine, adapter_only=not is_moe, interrupt=True)
        groups = drawing.result(60)
    assert [[(len(one.tokens), sorted(set(one.token_versions))) for one in group] for group in groups] == [
        [(LIMIT, [0, 1, 2])] * 3,
        [(2, [2])] * 3,
    ]
    assert tokens_drawn(run.events) == 3 * (LIMIT + 2)
    for prompt, group in zip(prompts, groups, strict=True):
        for drawn in group:
            assert (drawn.stop_reason, drawn.routed_experts is not None) == ("length", is_moe)
            assert_each_token_is_of_its_version(models, prompt, drawn)


@pytest.mark.large
def test_updates_at_any_moment_leave_every_response_whole(restored, tmp_path):
    """Nothing is frozen here, so requests are on their way, queued, in prefill, decoding and ending."""
    server, drawn, is_over = restored("moe"), [], threading.Event()
    tokenizer = transformers.AutoTokenizer.from_pretrained(server.model)

    async def keep_drawing(number):
        prompt, stop = PROMPT * (1 + number), "1 2" if number % 2 else None
        while not is_over.is_set():
            options = {"max_new_tokens": 5 + 4 * number, "stop": stop, "return_routes": True, "affinity": number}
            group = await rollout._complete_group(prompt, 1 + number % 3, **options)
            drawn.extend((prompt, options, one) for one in group)

    async def main():
        await asyncio.gather(*map(keep_drawing, range(12)))

    with (
        MegatronWorker(config(server.model, optimizer={"lr": 0.02})) as worker,
        ThreadPoolExecutor() as pool,
        engine(server.url, retries=0, max_requests=9, bucket_bytes=None) as rollout,
    ):
        models, drawing = {0: reference.load(server.model)}, pool.submit(asyncio.run, main())
        for version in range(1, 21):
            models[version] = train(worker, tmp_path)
            worker.update_weights(rollout, interrupt=version % 10 > 0)
        is_over.set()
        drawing.result(120)
    assert sum(bool(one.updates) for *_, one in drawn) > 10
    for prompt, options, one in drawn:
        ends = [
            1 in part or (options["stop"] or "never") in tokenizer.decode(part)
            for part in (one.tokens[:-1], one.tokens)
        ]
        assert ends == [False, one.stop_reason == "stop"]
        assert one.stop_reason == "stop" or len(one.tokens) == options["max_new_tokens"]
        assert_each_token_is_of_its_version(models, prompt, one)


@pytest.mark.parametrize("is_retried", [True, False])
def test_requests_wait_for_the_retry_of_a_failed_interruption_but_not_for_ever(
    restored, monkeypatch, tmp_path, is_retried
):
    server, faults = restored("llama3-tied"), [(500, "out of luck")]
    if not is_retried:
        monkeypatch.setattr("megatron_rl.weights.sender.RETRY_SECONDS", 0.01)

    def fail_once(route, body):
        return faults.pop() if faults and route == "/update_weights_from_tensor" else None

    with (
        MegatronWorker(config(server.model, optimizer={"lr": 0.02})) as worker,
        stalling(server, monkeypatch, fail_once, transport="http") as run,
    ):
        models, freeze = {0: reference.load(server.model), 1: train(worker, tmp_path)}, run.stall(1)
        calls = [run.pool.submit(run.engine.generate, [PROMPT], **ENDLESS)]
        freeze()
        with pytest.raises(RolloutError, match="out of luck"):
            worker.update_weights(run.engine, interrupt=True)
        calls.append(run.pool.submit(run.engine.generate, [PROMPT], max_new_tokens=2))
        if not is_retried:
            assert all(isinstance(call.exception(60), InputError) for call in calls)
            return
        worker.update_weights(run.engine, interrupt=True)
        early, late = (call.result(60)[0][0] for call in calls)
    assert (len(early.tokens), set(early.token_versions), set(late.token_versions)) == (LIMIT, {0, 1}, {1})
    assert_each_token_is_of_its_version(models, PROMPT, early)


def test_a_request_on_its_way_to_the_server_holds_up_no_update_and_is_sent_again(restored, monkeypatch):
    server, on_its_way, updated = restored("llama3-tied"), threading.Event(), threading.Event()

    def delay(route, body):
        if route == "/generate" and not on_its_way.is_set():
            on_its_way.set()
            assert updated.wait(60)
            return 500, "nobody reads this"
        return None

    with MegatronWorker(config(server.model)) as worker, stalling(server, monkeypatch, delay) as run:
        drawing = run.pool.submit(run.engine.generate, [PROMPT], max_new_tokens=3, stop_token_ids=[])
        assert on_its_way.wait(60)
        worker.update_weights(run.engine, interrupt=True)
        updated.set()
        assert len(drawing.result(60)[0][0].tokens) == 3


def test_a_stop_string_may_span_an_interruption(restored, monkeypatch):
    server = restored("qwen3")  # which has a tokenizer, and sees only the second part of the string
    greedy = reference.greedy(reference.load(server.model), PROMPT, LIMIT - 5, eos_token_id=None).tolist()
    stop = transformers.AutoTokenizer.from_pretrained(server.model).decode(greedy[1:])
    with stalling(server, monkeypatch) as run:
        freeze = run.stall(1)
        drawing = run.pool.submit(run.engine.generate, [PROMPT], stop=stop, truncation=Truncation(top_k=1), **ENDLESS)
        freeze()
        with run.engine._held(interrupt=True):
            pass
        [[drawn]] = drawing.result(60)
    assert (drawn.tokens, drawn.stop_reason, run.routes.count("/generate")) == (greedy, "stop", 2)


@pytest.mark.parametrize("name", ["moe", "qwen3", "llama3-tied"])
def test_each_sample_ends_on_the_token_that_completes_a_stop_string(restored, name):
    server, stop, events = restored(name), ["1 1", "2 ", "</s>"], []
    tokenizer, options = transformers.AutoTokenizer.from_pretrained(server.model), {"return_routes": name == "moe"}
    options |= {"max_new_tokens": 200, "stop_token_ids": [], "stop": stop}
    with proxy(server.url, watch=events.append) as (url, _), engine(url, retries=0) as rollout:
        [group] = rollout.generate([PROMPT], samples_per_prompt=4, **options)
        group.append(asyncio.run(rollout.complete(PROMPT, **options)))
    for drawn in group:
        texts = tokenizer.decode(drawn.tokens[:-1]), tokenizer.decode(drawn.tokens)
        assert [any(one in text for one in stop) for text in texts] == [False, True]
        assert drawn.stop_reason == "stop"
        assert_each_token_is_of_its_version({0: reference.load(server.model)}, PROMPT, drawn)
    if name == "qwen3":
        assert tokens_drawn(events) == sum(len(drawn.tokens) for drawn in group)


def test_a_broken_stream_goes_on_from_its_last_token_and_fetches_the_lost_routes(restored):
    server, seen = restored("moe"), []

    def hang_up_once(line):
        if line.startswith(b"data: {"):
            seen.append(json.loads(line[5:])["output_ids"])
            slow_down(server.url, None)
            if len(seen) == 2:
                raise ConnectionError

    with proxy(server.url, watch=hang_up_once) as (url, _), engine(url, retries=1) as rollout:
        slow_down(server.url, 0.5)  # until the first event, which would otherwise be joined with the last now and then
        [[drawn]] = rollout.generate([PROMPT], max_new_tokens=20, stop_token_ids=[], return_routes=True)
    assert drawn.tokens == [token for event in (seen[0], *seen[2:]) for token in event]
    assert_each_token_is_of_its_version({0: reference.load(server.model)}, PROMPT, drawn)


def test_an_episode_of_40_turns_transfers_its_routes_once(restored):
    server, lines = restored("moe"), []

    async def play():
        for _ in range(40):
            turn = await episode.generate(max_new_tokens=2)
            episode.observe([7, 8, 9])
        return turn

    with proxy(server.url, watch=lines.append) as (url, _), engine(url) as rollout:
        episode = Episode(rollout, PROMPT, max_new_tokens=200, stop_token_ids=[], return_routes=True)
        asyncio.run(play())
    events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    sent = sum(len(event["meta_info"].get("routed_experts") or "") for event in events)
    routes = episode.sample().routed_experts
    once = len(base64.b64encode(routes.int().numpy().tobytes()))  # SGLang has no other form
    assert len(routes) == len(PROMPT) + 40 * 5 - 4
    assert once <= sent <= 1.1 * once


def test_only_silence_from_a_server_that_is_not_working_is_a_timeout(restored):
    server, release, checks = restored("llama3-tied"), threading.Event(), defaultdict(int)

    def speed_up_after_a_check(route, body):
        checks[route] += 1
        if route == "/v1/loads?include=core" and checks[route] == 2:  # so the first was passed
            slow_down(server.url, None)

    with proxy(server.url, speed_up_after_a_check) as (url, _), engine(url, retries=0) as rollout:
        rollout._replicas.servers[0].timeout = 2
        slow_down(server.url, 0.3)
        try:
            [[drawn]] = rollout.generate([PROMPT], max_new_tokens=100, stop_token_ids=[])
        finally:
            slow_down(server.url, None)
    assert (len(drawn.tokens), checks["/v1/loads?include=core"] >= 2) == (100, True)

    def lose(route, body):
        return (release.wait(60) and (500, "too late")) if route == "/generate" else None

    with proxy(server.url, lose) as (url, _), engine(url, retries=0) as rollout:
        rollout._replicas.servers[0].timeout = 0.5
        with pytest.raises(RolloutError, match=r"did not answer /generate within 0\.5 s"):
            rollout.generate([PROMPT], max_new_tokens=1)
        release.set()


def test_an_error_that_comes_as_an_event_is_quoted_and_not_retried(restored):
    def spoil(route, body):
        if route == "/generate":
            body["sampling_params"]["top_p"] = 7

    with proxy(restored("llama3-tied").url, spoil) as (url, routes), engine(url) as rollout:
        with pytest.raises(RolloutError, match=r"answered /generate with 400: .*top_p"):
            rollout.generate([PROMPT], max_new_tokens=1)
        assert routes.count("/generate") == 1
