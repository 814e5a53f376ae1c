"""The embedded engine under several threads and coroutines. Hooks on the model decide the timing."""

import asyncio
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from megatron_rl import InputError, MegatronWorker, RolloutError
from megatron_rl.rollout import EmbeddedEngine, RolloutEngine
from tests.support import reference
from tests.support.interruptions import assert_each_token_is_of_its_version, train
from tests.support.on_policy import exact_config
from tests.support.workers import config

PROMPTS = [[3, 4, 5, 6, 7], [8]]
ENDLESS = {"max_new_tokens": 12, "stop_token_ids": []}


@contextmanager
def running(folder, **options):
    """Yield an engine and threads. The engine's shutdown ends whatever a failed test leaves waiting."""
    engine = EmbeddedEngine(folder, **{"dtype": "float32", "device": "cpu", **options})
    with ThreadPoolExecutor() as pool:
        try:
            yield engine, pool
        finally:
            engine.shutdown()


def stall(engine, passes, until):
    """Hold each of these forward passes until `until()`. Return a function that waits for the next of them."""
    reached, count = threading.Semaphore(0), iter(range(1, 10**6))

    def hook(*_):
        if next(count) in passes:
            reached.release()
            deadline = time.monotonic() + 60
            while not until():
                assert time.monotonic() < deadline
                time.sleep(0.001)

    def wait():
        assert reached.acquire(timeout=60)

    engine._model.register_forward_pre_hook(hook)
    return wait


def is_interrupting(engine):
    return lambda: engine._access._paused_until == math.inf


@pytest.mark.parametrize("call", ["generate", "group"])
def test_updates_in_mid_generation_lose_no_token_and_each_token_is_of_its_version(tiny, tmp_path, call):
    models, options = {0: reference.load(tiny("moe"))}, {**ENDLESS, "return_routes": True}

    async def groups():
        return await asyncio.gather(*(engine._complete_group(prompt, 2, **options) for prompt in PROMPTS))

    with running(tiny("moe")) as (engine, pool), MegatronWorker(config(tiny("moe"), optimizer={"lr": 0.02})) as worker:
        wait = stall(engine, {3, 8}, is_interrupting(engine))
        if call == "generate":
            drawing = pool.submit(engine.generate, PROMPTS, samples_per_prompt=2, **options)
        else:
            drawing = pool.submit(asyncio.run, groups())
        for version in (1, 2):
            models[version] = train(worker, tmp_path)
            wait()
            worker.update_weights(engine, interrupt=True)
        for prompt, group in zip(PROMPTS, drawing.result(60), strict=True):
            for drawn in group:
                assert (drawn.weight_version, drawn.updates, len(drawn.tokens)) == (0, ((3, 1), (8, 2)), 12)
                assert_each_token_is_of_its_version(models, prompt, drawn)


def test_in_true_on_policy_mode_an_interruption_proves_equality_and_keeps_it(tiny):
    with (
        running(tiny("llama"), dtype="bfloat16", true_on_policy=True) as (engine, pool),
        MegatronWorker(exact_config(tiny("llama"))) as worker,
    ):
        with engine._seeded(0):
            unbroken = engine.generate(PROMPTS, **ENDLESS)
        wait = stall(engine, {3}, is_interrupting(engine))
        drawing = pool.submit(engine.generate, PROMPTS, **ENDLESS)
        wait()
        worker.update_weights(engine, interrupt=True)
        assert drawing.result(60) == unbroken


def test_without_interrupt_an_update_waits_and_new_requests_wait_for_it(tiny):
    weights = reference.load(tiny("llama")).state_dict()
    with running(tiny("llama")) as (engine, pool):
        go_on = threading.Event()
        wait = stall(engine, {3}, go_on.is_set)
        early = pool.submit(engine.generate, PROMPTS, **ENDLESS)
        wait()
        update = pool.submit(engine.load_weights, [weights], version=1)
        while engine._access._updater is None and not update.done():
            time.sleep(0.001)
        late = pool.submit(engine.generate, PROMPTS, **ENDLESS)
        go_on.set()
        assert [set(one.result(60)[0][0].token_versions) for one in (early, late)] == [{0}, {1}]


@pytest.mark.parametrize("is_retried", [True, False])
def test_requests_wait_for_the_retry_of_a_failed_interruption_but_not_for_ever(tiny, monkeypatch, is_retried):
    if not is_retried:
        monkeypatch.setattr("megatron_rl.weights.sender.RETRY_SECONDS", 0.01)
    with running(tiny("llama")) as (engine, pool):
        wait = stall(engine, {3}, is_interrupting(engine))
        early = pool.submit(engine.generate, PROMPTS, **ENDLESS)
        wait()
        with pytest.raises(InputError, match="left out"), engine._held(interrupt=True):
            engine.load_weights([{"model.norm.weight": torch.ones(32)}], version=1)
        late = pool.submit(engine.generate, PROMPTS, **ENDLESS)
        if is_retried:
            engine.load_weights([reference.load(tiny("llama")).state_dict()], version=1)
            assert [one.result(60)[0][0].token_versions for one in (early, late)] == [[0] * 3 + [1] * 9, [1] * 12]
        else:
            assert all("did not finish" in str(one.exception(60)) for one in (early, late))


def test_an_engine_that_cannot_be_interrupted_is_refused(tiny):
    class Own(RolloutEngine):
        generate = load_weights = None

    with MegatronWorker(config(tiny("llama"))) as worker, pytest.raises(InputError, match=r"Own cannot.*Leave out"):
        worker.update_weights(Own(), interrupt=True)


def test_shutdown_returns_when_no_thread_generates_and_fails_every_call(tiny):
    with running(tiny("llama"), batch_size=1) as (engine, pool):
        wait = stall(engine, {3}, lambda: engine._access._is_closed)
        calls = [pool.submit(asyncio.run, engine._complete_group([3], 2, **ENDLESS))]
        wait()
        calls.append(pool.submit(engine.generate, PROMPTS, **ENDLESS))
        engine.shutdown()
        assert not any(thread.is_alive() for thread in engine._rounds.thread._threads)
        calls.append(pool.submit(asyncio.run, engine.complete([3], **ENDLESS)))
        assert all(isinstance(one.exception(60), RolloutError) for one in calls)


def test_the_callers_loop_goes_on_and_a_cancelled_call_is_not_decoded_further(tiny):
    async def main():
        call = asyncio.create_task(engine.complete([3], max_new_tokens=200, stop_token_ids=[]))
        await asyncio.to_thread(wait)
        call.cancel()
        await asyncio.wait([call])
        cancelled.set()
        return await engine.complete([3], max_new_tokens=2, stop_token_ids=[])

    with running(tiny("llama")) as (engine, _):
        cancelled, passes = threading.Event(), []
        wait = stall(engine, {3}, cancelled.is_set)
        engine._model.register_forward_hook(lambda *_: passes.append(None))
        assert len(asyncio.run(main()).tokens) == 2
    assert len(passes) == 3 + 2


def test_coroutines_are_batched_and_draw_the_same_whichever_thread_is_slow(tiny):
    def run(engine_delay, loop_delay):
        async def episode(number):
            tokens = [3]
            for _ in range(3):
                turn = engine.complete(tokens, max_new_tokens=4, stop_token_ids=range(8))
                for _ in range(number % 3):  # so that a turn takes some episodes longer to get
                    turn = asyncio.wait_for(asyncio.ensure_future(turn), 60)
                tokens = tokens + (await turn).tokens
                time.sleep(loop_delay)
            return tokens

        async def main():
            return await asyncio.gather(*map(episode, range(7)))

        def watch(model, inputs):
            sizes.append(len(inputs[0]))
            time.sleep(engine_delay)

        sizes = []
        with running(tiny("llama"), batch_size=5) as (engine, _):
            engine._model.register_forward_pre_hook(watch)
            return asyncio.run(main()), sizes

    first = run(0.005, 0)
    assert first == run(0, 0.005)
    assert max(first[1]) == 5


def test_seeded_calls_neither_see_nor_move_the_engines_generator(tiny):
    async def seeded():
        with engine._seeded(5):
            return await engine.complete([3], **ENDLESS)

    async def both():
        return await asyncio.gather(engine.complete([3], **ENDLESS), seeded())

    with running(tiny("llama")) as (engine, _):
        together = asyncio.run(both())
        alone = [engine.generator.manual_seed(seed) and engine.generate([[3]], **ENDLESS)[0][0] for seed in (0, 5)]
    assert together == alone
