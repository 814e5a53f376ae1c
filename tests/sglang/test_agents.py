import asyncio

import pytest

from megatron_rl import MegatronWorker
from tests.support import agents
from tests.support.servers import engine, proxy

pytestmark = pytest.mark.sglang


def test_three_tool_calls_make_one_sample_and_fetch_each_route_once(served, tmp_path):
    config = {"model": {"path": agents.save_caller(tmp_path), "dtype": "float32"}, "temperature": agents.TEMPERATURE}
    starts = []

    def watch(route, body):
        starts.extend([body.get("routed_experts_start_len")] if route == "/generate" else [])

    with (
        proxy(served("moe").url, watch) as (url, _),
        engine(url, transport="http", verify="none") as rollout,
        MegatronWorker(config) as worker,
    ):
        worker.update_weights(rollout)
        for stream in (False, True):
            starts.clear()
            sample = asyncio.run(agents.assert_three_calls_make_one_sample(rollout, worker, stream=stream))
            ends = (sample.loss_mask.diff() < 0).nonzero().flatten() + len(sample.prompt)
            assert starts == [0, *ends.tolist()]
