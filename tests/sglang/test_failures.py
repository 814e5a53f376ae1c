"""What goes wrong between a trainer and a server ends in an error that says why, and can be retried."""

import base64
import logging
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from megatron_rl import InputError, MegatronWorker, RolloutError
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import SGLangEngine
from megatron_rl.weights.transports.http import encode
from tests.support import servers
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.servers import KEYS, client, engine, is_paused, proxy, served_logprobs
from tests.support.workers import config

pytestmark = pytest.mark.sglang
BUCKET_ROUTES = ("/update_weights_from_distributed", "/update_weights_from_tensor")


@pytest.fixture
def trained(served):
    """A worker one step away from the tied server's model."""
    with MegatronWorker(config(served("llama3-tied").model, optimizer={"lr": 0.01})) as worker:
        worker.train_step(make_samples(), GRPOLoss())
        yield worker


def assert_holds(url, worker):
    ours = torch.cat(worker.compute_logps(make_samples()))
    torch.testing.assert_close(served_logprobs(url, make_samples()), ours, rtol=0, atol=1e-4)
    assert client(url).weight_version() == str(worker.weight_version)


def test_a_wrong_key_is_named_and_no_key_is_shown(restored, trained, caplog):
    server = restored("llama3-tied")
    caplog.set_level(logging.DEBUG)
    with pytest.raises(RolloutError, match=r"401.*Check the engine's api_key") as first:
        SGLangEngine(server.url, api_key="wrong-secret")
    with engine(server.url, admin_api_key="wrong-secret") as rollout:
        with pytest.raises(RolloutError, match=r"/pause_generation with 401.*admin_api_key") as second:
            trained.update_weights(rollout)
        shown = [
            first.value,
            second.value,
            caplog.text,
            repr(rollout._replicas.servers),
            server.process.log.read_text(),
        ]
    assert not any("secret" in str(text) for text in [*shown, server.process.process.args])
    assert client(server.url).weight_version() == "default"


@pytest.mark.parametrize("transport", ["process_group", "http"])
def test_a_failed_bucket_leaves_the_version_and_the_pause_and_can_be_retried(restored, transport):
    server, buckets = restored("llama3-tied"), []
    real = server.url
    options = config(server.model, parallel={"pp": 2}, optimizer={"lr": 0.01})

    def fail_the_second(route, body):
        if route in BUCKET_ROUTES:
            buckets.append(route)
            return (400, '{"success": false, "message": "out of luck"}') if len(buckets) == 2 else None
        return None

    with proxy(real, fail_the_second) as (url, _):

        def run():
            with MegatronWorker(options) as worker, engine(url, transport=transport) as rollout:
                worker.train_step(make_samples(), GRPOLoss())
                with pytest.raises(RolloutError, match=f"{url} answered /update_weights_from.* 400.*out of luck"):
                    worker.update_weights(rollout)
                with pytest.raises(InputError, match="last weight update failed"):
                    rollout.generate([[3]], max_new_tokens=1)
                state = client(url).weight_version(), is_paused(real)
                worker.update_weights(rollout)
                assert_holds(url, worker)
                return state

        assert on_ranks(2, run, deadline=100) == [("default", True)] * 2


def test_a_busy_cache_is_flushed_after_a_wait(served, trained):
    times = []

    def busy_twice(route, body):
        if route == "/flush_cache":
            times.append(time.monotonic())
            return (400, "Flush cache failed.") if len(times) < 3 else None
        return None

    with proxy(served("llama3-tied").url, busy_twice) as (url, routes), engine(url, verify="none") as rollout:
        trained.update_weights(rollout)
        steps = [route for route in dict.fromkeys(routes) if "info" not in route and "group" not in route]
        assert_holds(url, trained)
    assert len(times) == 3
    assert times[2] - times[0] >= 0.75
    assert steps == [
        "/pause_generation",
        "/begin_weight_update",
        "/update_weights_from_distributed",
        "/end_weight_update",
        "/flush_cache",
        "/update_weight_version",
        "/continue_generation",
    ]


@pytest.mark.parametrize(
    ("verify", "renamed", "message"),
    [
        ("all", "layers.2.mlp.experts.3.up_proj", r"not wholly written.*layers\.2\.mlp\.experts\.w13_weight"),
        ("logprobs", "layers.1.self_attn.o_proj", "log-probs differ from the trainer's"),
    ],
)
def test_a_tensor_that_the_server_drops_in_silence_stops_the_update(restored, tiny, verify, renamed, message):
    def rename(route, body):
        if route == "/update_weights_from_distributed":
            body["names"] = [name.replace(renamed, renamed + "x").replace("projx", "x") for name in body["names"]]

    real = restored("moe").url
    with MegatronWorker(config(tiny("moe", seed=1, intermediate_size=64))) as worker:
        with proxy(real, rename) as (url, _), engine(url, verify=verify) as rollout:
            with pytest.raises(RolloutError, match=message):
                worker.update_weights(rollout)
            assert (client(real).weight_version(), is_paused(real)) == ("default", True)
        with engine(real) as rollout:
            worker.update_weights(rollout)
        assert_holds(real, worker)


def test_a_stream_is_proven_as_an_update_is(restored, tiny):
    def drop_one_expert(route, body):
        if route == "/update_weights_from_tensor":
            [payload, _] = map(base64.b64decode, body["serialized_named_tensors"])
            body["serialized_named_tensors"] = encode(
                [payload.replace(b"2.mlp.experts.3.up", b"2.mlp.experts.9.up")] * 2
            )

    real = restored("moe").url
    with MegatronWorker(config(tiny("moe", seed=1, intermediate_size=64))) as worker:
        with proxy(real, drop_one_expert) as (url, _), engine(url) as rollout:
            with pytest.raises(RolloutError, match=r"not wholly written.*layers\.2\.mlp\.experts\.w13_weight"):
                rollout.load_weights(worker.export_weights(), version=0)
            assert (client(real).weight_version(), is_paused(real)) == ("default", True)
        with proxy(real) as (url, routes), engine(url) as rollout:
            rollout.load_weights(worker.export_weights(bucket_bytes=20_000), version=0)
            assert routes.count("/end_weight_update") == 2
            assert_holds(real, worker)
            routes.clear()
            rollout.load_weights(worker.export_weights(), version=0)
            assert "/weights_checker" not in routes
            client(real).set_weight_version("default")  # as after a restart
            rollout.load_weights(worker.export_weights(), version=0)
            assert "/weights_checker" in routes


def test_a_server_that_reads_shared_memory_late_still_gets_each_bucket(served, trained):
    def dawdle(route, body):
        if route in BUCKET_ROUTES:
            time.sleep(0.2)

    real = served("llama3-tied").url
    with proxy(real, dawdle) as (url, routes), engine(url, transport="shared_memory", verify="none") as rollout:
        trained.update_weights(rollout)
    assert routes.count("/update_weights_from_tensor") > 5
    assert_holds(real, trained)


def test_what_would_kill_a_server_never_reaches_it(restored, tiny):
    server = restored("llama3-tied")
    with proxy(server.url) as (url, routes), engine(url) as rollout:
        routes.clear()
        for prompt, message in [
            ([3, 37], "from 0 to 36"),
            ([-1], "from 0"),
            ([], "at least one"),
            ([3] * 300, "at most"),
        ]:
            with pytest.raises(InputError, match=rf"prompts\[1\].*{message}"):
                rollout.generate([[3], prompt], max_new_tokens=1)
        with pytest.raises(InputError, match="enable-return-routed-experts"):
            rollout.generate([[3]], max_new_tokens=1, return_routes=True)
        other = r"another model.*it has \[64, 32\], and the update has \[48, 32\]"
        with MegatronWorker(config(tiny("llama3-tied"))) as worker, pytest.raises(InputError, match=other):
            worker.update_weights(rollout)
        assert routes == []
        [[long]] = rollout.generate([[3] * 245], max_new_tokens=1000, stop_token_ids=[])
        assert (long.stop_reason, 245 + len(long.tokens)) == ("length", rollout.context_tokens)
    with pytest.raises(InputError, match=r"serves a llama, but .* is a qwen3"):
        engine(server.url, model=tiny("qwen3"))


def test_an_update_waits_for_the_requests_in_flight(served, trained):
    with proxy(served("llama3-tied").url) as (url, routes), engine(url) as rollout, ThreadPoolExecutor() as pool:
        trained.update_weights(rollout)
        trained.train_step(make_samples(), GRPOLoss())
        routes.clear()
        running = pool.submit(rollout.generate, [[3]], max_new_tokens=100, stop_token_ids=[])
        while not routes:
            time.sleep(0.01)
        trained.update_weights(rollout)
        [[old]], [[new]] = running.result(), rollout.generate([[3]], max_new_tokens=1)
    assert (len(old.tokens), old.weight_version, new.weight_version) == (100, 1, 2)


def test_a_replica_that_someone_else_updated_is_not_sampled_from(served, trained):
    url = served("llama3-tied").url
    with engine(url, retries=0) as rollout:
        trained.update_weights(rollout)
        client(url).set_weight_version("default")
        with pytest.raises(RolloutError, match="at weight version default, not 1"):
            rollout.generate([[3]], max_new_tokens=1)


def test_a_replica_that_stops_answering_and_then_dies_in_mid_sync_costs_no_request(served, trained):
    healthy, victim = served("llama3-tied"), servers.start(served("llama3-tied").model)
    buckets = []

    def kill_at_the_second_bucket(route, body):
        if route in BUCKET_ROUTES and armed and len(buckets) == 1:
            os.killpg(victim.process.pid, signal.SIGKILL)
        buckets.extend([route] * (armed and route in BUCKET_ROUTES))

    armed = False
    try:
        with proxy(victim.wait(240), kill_at_the_second_bucket) as (url, routes), engine([url, healthy.url]) as both:
            trained.update_weights(both)
            assert len(both.generate([[3]] * 4, max_new_tokens=1)) == 4
            assert routes.count("/generate") == 1 + 2  # the check, and its half of the prompts

            with (
                engine([victim.url, healthy.url], timeout=5) as hasty,
                engine(victim.url, timeout=1, retries=1) as alone,
            ):
                os.killpg(victim.process.pid, signal.SIGSTOP)
                assert [len(group) for group in hasty.generate([[3]] * 4, max_new_tokens=1)] == [1] * 4
                with pytest.raises(RolloutError, match=f"{victim.url} did not answer /generate within 1 s"):
                    alone.generate([[3]], max_new_tokens=1)
                with pytest.raises(RolloutError, match=f"{victim.url} did not answer"):
                    trained.update_weights(alone)
                os.killpg(victim.process.pid, signal.SIGCONT)

            trained.update_weights(both)
            trained.train_step(make_samples(), GRPOLoss())
            armed = True
            with pytest.raises(RolloutError, match=f"{url} did not answer /update_weights_from_distributed"):
                trained.update_weights(both)
            assert (client(healthy.url).weight_version(), is_paused(healthy.url)) == ("1", True)
            assert trained.update_weights(both)["sync/replicas"] == 1
            assert {group[0].weight_version for group in both.generate([[3]] * 4, max_new_tokens=1)} == {2}
            assert_holds(healthy.url, trained)
    finally:
        victim.close()
        shutil.rmtree(victim.log.parent, ignore_errors=True)


def test_a_server_that_stops_answering_in_mid_sync_is_given_up(served, trained):
    def swallow(route, body):
        if route == "/update_weights_from_distributed":
            time.sleep(6)
            return 500, "too late"
        return None

    real = served("llama3-tied").url
    with (
        proxy(real, swallow) as (url, _),
        engine(url, timeout=5, verify="none") as rollout,
        pytest.raises(RolloutError, match="did not answer /update_weights_from_distributed within 5 s"),
    ):
        trained.update_weights(rollout)
    with engine(real) as rollout:
        trained.update_weights(rollout)
    assert_holds(real, trained)


def test_a_server_listens_only_on_loopback(served):
    leader = psutil.Process(served("qwen3").process.process.pid)
    sockets = [one for process in (leader, *leader.children(True)) for one in process.net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
    assert KEYS["admin_api_key"] not in " ".join(leader.cmdline())
