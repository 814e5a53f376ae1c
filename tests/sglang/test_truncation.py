"""Greedy and truncated requests to a real server, against transformers' `generate`."""

import asyncio
import math

import pytest

from megatron_rl.rollout import Episode, Truncation
from tests.support import reference, servers
from tests.support.servers import engine

pytestmark = pytest.mark.sglang
PROMPTS = [[3, 4, 5, 6, 7], [8], [9, 10, 11]]
GREEDY = Truncation(top_k=1)


@pytest.fixture(scope="module")
def opinionated(tiny):
    """A server with defaults of its own for every setting that could change a draw."""
    defaults = '{"temperature": 0.1, "top_k": 2, "top_p": 0.3, "min_p": 0.5, "repetition_penalty": 1.9}'
    process = servers.start(tiny("llama"), preferred_sampling_params=defaults)
    try:
        with engine(process.wait(240)) as rollout:
            yield rollout, reference.load(tiny("llama"))
    finally:
        process.close()


def test_greedy_responses_are_those_of_transformers_and_have_no_log_probs(opinionated):
    rollout, model = opinionated
    groups = rollout.generate(PROMPTS, samples_per_prompt=2, max_new_tokens=12, temperature=0.6, truncation=GREEDY)
    wanted = [reference.greedy(model, prompt, 12).tolist() for prompt in PROMPTS]
    assert [[one.tokens for one in group] for group in groups] == [[tokens] * 2 for tokens in wanted]
    assert all(sum(map(math.isnan, one.logprobs)) == len(one.tokens) for group in groups for one in group)


def first_tokens(rollout, **kept):
    options = {"samples_per_prompt": 600, "max_new_tokens": 1, "temperature": 0.6}
    return [one.tokens[0] for one in rollout.generate([[5]], truncation=Truncation(**kept), **options)[0]]


@pytest.mark.parametrize("kept", [{"top_k": 5}, {"top_p": 0.6}, {"top_k": 99, "top_p": 0.6}], ids=str)
def test_truncated_draws_follow_the_distribution_of_transformers(opinionated, kept):
    rollout, model = opinionated
    reference.assert_drawn_from(first_tokens(rollout, **kept), reference.truncated(model, [5], 0.6, **kept))


def test_with_both_limits_the_server_keeps_the_tokens_that_each_would_keep_alone(opinionated):
    """transformers measures top_p within the top k, and so keeps fewer."""
    rollout, model = opinionated
    wanted = reference.truncated(model, [5], 0.6, top_k=6) * (reference.truncated(model, [5], 0.6, top_p=0.6) > 0)
    reference.assert_drawn_from(first_tokens(rollout, top_k=6, top_p=0.6), wanted / wanted.sum())
    assert reference.truncated(model, [5], 0.6, 6, 0.6).count_nonzero() < wanted.count_nonzero()


def test_every_turn_of_an_episode_with_routes_is_greedy(restored):
    server = restored("moe")
    with engine(server.url) as rollout:
        episode = Episode(rollout, [3], max_new_tokens=8, stop_token_ids=[], return_routes=True, truncation=GREEDY)
        for _ in range(2):
            asyncio.run(episode.generate(max_new_tokens=4))
    wanted = reference.greedy(reference.load(server.model), [3], 8, eos_token_id=None)
    assert episode.sample().response.tolist() == wanted.tolist()
