"""Greedy and truncated responses are those of transformers' `generate`, and cannot be trained on."""

import asyncio

import pytest
import torch

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import Completion, EmbeddedEngine, Episode, RolloutEngine, Truncation
from tests.support import reference
from tests.support.workers import config

PROMPTS = [[3, 4, 5, 6, 7], [8], [9, 10, 11]]
GREEDY = Truncation(top_k=1)


def embedded(folder, **options):
    return EmbeddedEngine(folder, dtype="float32", device="cpu", **options)


@pytest.mark.parametrize("name", ["llama", "moe", "deepseek"])
def test_greedy_responses_are_those_of_transformers(tiny, name):
    model = reference.load(tiny(name))
    wanted = [reference.greedy(model, prompt, 12, eos_token_id=[1, 2, 3]).tolist() for prompt in PROMPTS]
    groups = embedded(tiny(name), batch_size=4).generate(
        PROMPTS, samples_per_prompt=2, max_new_tokens=12, stop_token_ids=[1, 2, 3], truncation=GREEDY
    )
    assert [[one.tokens for one in group] for group in groups] == [[tokens] * 2 for tokens in wanted]


def test_greedy_decoding_breaks_a_tie_as_transformers_does(tiny, tmp_path):
    model = reference.load(tiny("llama"))
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(tmp_path)
    [[drawn]] = embedded(tmp_path).generate([[3]], max_new_tokens=8, truncation=GREEDY)
    assert drawn.tokens == reference.greedy(model, [3], 8).tolist()


@pytest.mark.parametrize(
    "kept",
    [
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_k": 6, "top_p": 0.7},
        {"top_k": -1, "top_p": 1e-9},
        {"top_k": 99, "top_p": 0.8},
    ],
    ids=str,
)
def test_truncated_draws_follow_the_distribution_of_transformers(tiny, kept):
    [group] = embedded(tiny("llama"), batch_size=4000).generate(
        [[5]], samples_per_prompt=4000, max_new_tokens=1, temperature=0.6, truncation=Truncation(**kept)
    )
    wanted = reference.truncated(reference.load(tiny("llama")), [5], 0.6, **kept)
    reference.assert_drawn_from([one.tokens[0] for one in group], wanted)


@pytest.mark.parametrize("truncation", [GREEDY, Truncation(top_p=0.9)], ids=["greedy", "top-p"])
def test_a_worker_refuses_to_train_on_a_truncated_response_or_episode(tiny, truncation):
    engine = embedded(tiny("llama"))
    [[drawn]] = engine.generate([[3]], max_new_tokens=4, truncation=truncation)
    episode = Episode(engine, [3], max_new_tokens=4, truncation=truncation)
    asyncio.run(episode.generate())
    with MegatronWorker(config(tiny("llama"))) as worker:
        for sample in (Sample(prompt=[3], response=drawn.tokens, rollout_logprobs=drawn.logprobs), episode.sample()):
            with pytest.raises(InputError, match="under a Truncation cannot be trained on"):
                worker.train_step([sample.replace(advantages=1.0)], GRPOLoss())


def test_an_engine_that_knows_no_truncation_works_until_it_is_asked_for_one():
    class Own(RolloutEngine):
        def generate(self, prompts, *, max_new_tokens, temperature=None, stop_token_ids=None, return_routes=False):
            return [[Completion(tokens=[4], logprobs=[-1.0], stop_reason="length", weight_version=0)]]

        def load_weights(self, buckets, *, version):
            pass

    assert asyncio.run(Episode(Own(), [3], max_new_tokens=1).generate()).tokens == [4]
    with pytest.raises(TypeError, match="truncation"):
        asyncio.run(Episode(Own(), [3], max_new_tokens=1, truncation=GREEDY).generate())


@pytest.mark.parametrize("options", [{"top_k": -2}, {"top_k": 0.9}, {"top_p": 0}, {"top_p": 95}], ids=str)
def test_a_truncation_that_cannot_be_meant_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Truncation(**options)


def test_a_temperature_of_zero_alone_is_refused_with_the_way_to_be_greedy(tiny):
    with pytest.raises(InputError, match=r"Truncation\(top_k=1\)"):
        embedded(tiny("llama")).generate(PROMPTS, max_new_tokens=1, temperature=0)
