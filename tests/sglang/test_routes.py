"""Routes from a real server: whole or turn by turn, and decoded here or in a helper process."""

import asyncio

import psutil
import pytest
import torch

from megatron_rl import RolloutError
from megatron_rl.rollout import EmbeddedEngine, Episode, SGLangEngine
from tests.support.servers import KEYS, engine, proxy

pytestmark = pytest.mark.sglang


def assert_routed_as_by_transformers(model, tokens, routes):
    reference = EmbeddedEngine(model, dtype="float32", device="cpu")
    [[wanted]] = reference.generate([tokens[:-1]], max_new_tokens=1, return_routes=True)
    assert routes.dtype == torch.uint8
    assert torch.equal(routes.sort().values, wanted.routed_experts.sort().values)


class Counting(SGLangEngine):
    turns = 0

    async def complete(self, prompt, **options):
        self.turns += 1
        return await super().complete(prompt, **options)


@pytest.mark.parametrize(("kind", "wanted"), [(SGLangEngine, [0, 4, 9]), (Counting, [0, 0, 0])])
def test_a_later_turn_fetches_only_the_new_rows_unless_a_subclass_completes_it(restored, kind, wanted):
    server, starts = restored("moe"), []

    def watch(route, body):
        starts.extend([body["routed_experts_start_len"]] if route == "/generate" else [])

    with proxy(server.url, watch) as (url, _), kind(url, **KEYS) as rollout:
        episode = Episode(rollout, [3, 4], max_new_tokens=20, stop_token_ids=[], return_routes=True)
        for observed in ([7, 8], [], [9]):
            turn = asyncio.run(episode.generate(max_new_tokens=3))
            episode.observe(observed)
    sample = episode.sample()
    assert starts == wanted
    assert kind is SGLangEngine or rollout.turns == 3
    assert torch.equal(turn.routed_experts, sample.routed_experts)
    assert_routed_as_by_transformers(server.model, [3, 4, *sample.response.tolist()], sample.routed_experts)


def test_a_large_reply_is_decoded_by_a_helper_that_ends_with_the_engine(restored, monkeypatch):
    server, prompt, others = restored("moe"), [3, 4, 5] * 60, set(psutil.Process().children())
    monkeypatch.setattr("megatron_rl.rollout.sglang.decoders.LARGE_BYTES", 4000)
    with engine(server.url) as rollout:
        rollout.generate([[3]], max_new_tokens=2, return_routes=True)
        assert set(psutil.Process().children()) == others
        [group] = rollout.generate([prompt], samples_per_prompt=3, max_new_tokens=2, return_routes=True)
        [helper] = set(psutil.Process().children()) - others
    assert not helper.is_running()
    assert len(group) == 3
    for one in group:
        assert_routed_as_by_transformers(server.model, prompt + one.tokens, one.routed_experts)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((200, "<html>"), "gave a reply that cannot be read"),
        ((400, "too long"), "answered /generate with 400: too long"),
    ],
)
def test_a_bad_reply_to_a_request_for_routes_names_the_server(served, answer, message):
    with (
        proxy(served("moe").url, lambda route, body: answer if route == "/generate" else None) as (url, _),
        engine(url, retries=0) as rollout,
        pytest.raises(RolloutError, match=f"{url} {message}"),
    ):
        rollout.generate([[3]], max_new_tokens=1, return_routes=True)
