"""A server with two ranks, each of which reads the memory of the trainer's rank beside it."""

import base64
import gc
import os
import re
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_rl import MegatronWorker, RolloutError
from megatron_rl.ranks import gather
from megatron_rl.weights.exchange import Exchange
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.servers import client, engine, proxy, served_logprobs
from tests.support.workers import config

pytestmark = pytest.mark.sglang
BUCKET = "/update_weights_from_tensor"


def owners(body):
    """torch names a file of shared memory after the process that made it."""
    return tuple(
        int(re.search(rb"/torch_(\d+)_", base64.b64decode(one))[1]) for one in body["serialized_named_tensors"]
    )


def test_each_rank_of_a_slow_server_reads_its_own_neighbours_buffer_while_all_wait_on_the_host(served, tiny):
    real, read_from, reading = served("moe").url, set(), []
    options = config(tiny("moe", seed=1, intermediate_size=64), parallel={"pp": 3})  # the third has no neighbour

    def dawdle(route, body):
        if route == BUCKET:
            read_from.add(owners(body))
            time.sleep(0.05)
            reading.append(time.monotonic())

    with proxy(real, dawdle) as (url, _):

        def run():
            made = []
            with (
                MegatronWorker(options) as worker,
                engine(url, transport="shared_memory", verify="none") as rollout,
                mock.patch.object(Exchange, "run", timed(made)),
            ):
                worker.update_weights(rollout)
                return os.getpid(), made, torch.cat(worker.compute_logps(make_samples()))

        pids, made, ours = zip(*on_ranks(3, run, deadline=100), strict=True)
    assert read_from == {pids[:2]}
    torch.testing.assert_close(served_logprobs(real, make_samples()), ours[0], rtol=0, atol=1e-4)
    assert len(reading) > 5
    # No rank enters the messages of a bucket before the server has been given the last but one.
    for starts in made:
        assert len(starts) == len(reading)
        assert all(start > read for start, read in zip(starts[2:], reading, strict=False))


def timed(starts):
    run = Exchange.run
    return lambda *arguments: starts.append(time.monotonic()) or run(*arguments)


def test_a_failure_at_the_server_or_on_a_rank_that_only_shares_reaches_every_rank_and_can_be_retried(restored, tiny):
    real, buckets = restored("moe").url, []
    options = config(tiny("moe", seed=1, intermediate_size=64), parallel={"pp": 3})
    broken = {"target": "megatron_rl.weights.transports.shared_memory._new_handle", "side_effect": MemoryError}

    def fail_the_second(route, body):
        buckets.extend([route] * (route == BUCKET))
        return (400, '{"success": false, "message": "out of luck"}') if route == BUCKET and len(buckets) == 2 else None

    with proxy(real, fail_the_second) as (url, _):

        def run():
            with MegatronWorker(options) as worker, engine(url, transport="shared_memory") as rollout:
                with (
                    mock.patch(**broken) if dist.get_rank() == 1 else nullcontext(),
                    pytest.raises(RolloutError, match=r"rank 1: .*could not be shared: MemoryError"),
                ):
                    worker.update_weights(rollout)
                gc.collect()
                left = list(Path("/dev/shm").glob(f"torch_{os.getpid()}_*"))
                with pytest.raises(RolloutError, match=f"rank 0: {url} answered {BUCKET} with 400.*out of luck"):
                    worker.update_weights(rollout)
                versions = gather(client(url).weight_version())
                worker.update_weights(rollout)
                return left, versions, torch.cat(worker.compute_logps(make_samples()))

        results = on_ranks(3, run, deadline=100)
    for left, versions, ours in results:
        assert (left, versions) == ([], ["default"] * 3)
        torch.testing.assert_close(served_logprobs(real, make_samples()), ours, rtol=0, atol=1e-4)
