"""What an engine tells about its real servers, and what it asks them for."""

import asyncio
import random

import pytest
import torch

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.rollout.sglang.checks import Probe
from tests.support import reference
from tests.support.models import VOCAB
from tests.support.servers import client, engine, proxy, reporting
from tests.support.workers import config

pytestmark = pytest.mark.sglang


def test_each_prompt_has_its_limit_and_any_prompt_below_the_context_gets_a_token(restored):
    with engine(restored("qwen3").url) as rollout:
        longest = [3] * (rollout.context_tokens - 1)
        groups = rollout.generate(
            [[3], [4], longest], samples_per_prompt=2, max_new_tokens=[4, 2, 9], stop_token_ids=[]
        )
        with pytest.raises(InputError, match="at most"):
            rollout.generate([[*longest, 3]], max_new_tokens=1)
    assert [[len(one.tokens) for one in group] for group in groups] == [[4, 4], [2, 2], [1, 1]]


@pytest.mark.parametrize(
    ("name", "facts", "routes", "dtype"),
    [
        ("moe", {}, True, "float32"),
        ("moe", {"enable_return_routed_experts": False, "dtype": "auto"}, False, "float16"),
        ("moe", {"moe_runner_backend": "flashinfer_trtllm", "dtype": "bfloat16"}, False, "bfloat16"),
        ("qwen3", {"enable_return_routed_experts": True, "dtype": "float"}, False, "float32"),
    ],
)
def test_the_engine_knows_its_dtype_and_whether_it_can_return_routes(restored, name, facts, routes, dtype):
    with reporting(restored(name).url, **facts) as (url, _), engine(url) as rollout:
        assert (rollout.can_return_routes, rollout.dtype) == (routes, dtype)
        if not routes:
            with pytest.raises(InputError, match=r"[rR]outes"):
                rollout.generate([[3]], max_new_tokens=1, return_routes=True)


def test_after_an_update_the_default_temperature_is_the_workers(served):
    server = served("qwen3")
    with MegatronWorker(config(server.model, temperature=0.5)) as worker, engine(server.url) as rollout:
        worker.update_weights(rollout)
        drawn = [rollout.generate([[3]], max_new_tokens=4)[0][0], asyncio.run(rollout.complete([3], max_new_tokens=4))]
        ours = worker.compute_logps([Sample(prompt=[3], response=one.tokens) for one in drawn])
    torch.testing.assert_close(ours, [torch.tensor(one.logprobs) for one in drawn], rtol=0, atol=1e-4)


def test_the_vocabularys_last_id_is_sampled_and_probed_as_any_other(restored):
    server, last = restored("qwen3"), VOCAB - 1
    with engine(server.url) as rollout:
        [group] = rollout.generate([[last]], samples_per_prompt=8, max_new_tokens=100, temperature=9, stop_token_ids=[])
    assert any(last in one.tokens for one in group)
    [wanted] = reference.logprobs(reference.load(server.model), [Sample(prompt=[last], response=[last, 0, last, 4])])
    Probe([last, last, 0, last, 4], wanted.detach(), "float32", None).check(client(server.url).described())


def test_a_server_in_deterministic_mode_gets_a_new_seed_for_every_sample(restored):
    """That mode needs a GPU's kernels, and so does a seed. The proxy reports the mode, and takes the seeds out."""
    real, seeds = restored("qwen3").url, []

    def take_seed(route, body):
        if route == "/generate":
            seeds.extend([body["sampling_params"].pop("sampling_seed", None)] * body["sampling_params"]["n"])

    with reporting(real, take_seed, enable_deterministic_inference=True) as (url, _):
        for _ in range(2):  # as a resumed run would
            random.seed(0)
            with engine(url) as rollout:
                groups = rollout.generate([[3], [3]], samples_per_prompt=3, max_new_tokens=[1, 2], stop_token_ids=[])
                for _ in range(2):
                    asyncio.run(rollout.complete([3], max_new_tokens=1, affinity=0))
    assert [[len(one.tokens) for one in group] for group in groups] == [[1] * 3, [2] * 3]
    assert len(set(seeds) - {None}) == len(seeds) == 16
    seeds.clear()
    with proxy(real, take_seed) as (url, routes), engine(url) as rollout:
        rollout.generate([[3]], samples_per_prompt=3, max_new_tokens=1)
    assert (seeds, routes.count("/generate")) == ([None] * 3, 1)
