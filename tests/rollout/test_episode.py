import asyncio
import gc
import json
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from megatron_rl import InputError, MegatronWorker
from megatron_rl.rollout import Completion, EmbeddedEngine, Episode, RolloutEngine
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.loop import train
from tests.support import reference
from tests.support.models import save_model
from tests.support.runs import in_this_process


class Scripted(RolloutEngine):
    """Answers with the turns that it was given, each under a newer version."""

    stop_token_ids, generator = (1,), torch.Generator()
    dtype, context_tokens, can_return_routes = "float32", 100, False

    def __init__(self, *turns):
        self.turns, self.prompts = turns, []

    def generate(self, prompts, *, samples_per_prompt=1, **options):
        self.prompts += prompts
        tokens = self.turns[len(self.prompts) - 1]
        reason = "stop" if tokens[-1] in self.stop_token_ids else "length"
        turn = Completion(
            tokens=tokens, logprobs=[-1.0] * len(tokens), stop_reason=reason, weight_version=len(self.prompts) - 1
        )
        return [[turn] * samples_per_prompt]

    def shutdown(self):
        pass

    def load_weights(self, buckets, *, version):
        pass


def test_observed_tokens_are_read_and_masked_and_the_oldest_version_is_kept():
    engine = Scripted([5, 6], [9])
    episode = Episode(engine, [3], max_new_tokens=6, group=4)
    with pytest.raises(InputError, match="taken no turn"):
        episode.sample()

    async def play():
        await episode.generate()
        episode.observe([7, 8])
        await episode.generate()
        episode.observe([2])
        with pytest.raises(InputError, match="used its 6 tokens"):
            await episode.generate()

    asyncio.run(play())
    sample = episode.sample(reward=1.0)
    assert engine.prompts == [[3], [3, 5, 6, 7, 8]]
    assert (sample.response.tolist(), sample.loss_mask.tolist()) == ([5, 6, 7, 8, 9], [1, 1, 0, 0, 1])
    assert (sample.weight_version, sample.group, sample.extra) == (0, 4, {"stopped": False, "reward": 1.0})


@pytest.mark.parametrize(("limit", "observed", "stopped"), [(2, [], True), (5, [7, 8], True), (4, [7, 8], False)])
def test_an_episode_whose_tokens_an_observation_used_up_is_cut_off(limit, observed, stopped):
    episode = Episode(Scripted([5, 1]), [3], max_new_tokens=limit)
    asyncio.run(episode.generate())
    episode.observe(observed)
    assert episode.sample().extra["stopped"] is stopped


def test_an_episode_samples_at_the_workers_temperature(tiny):
    engine = EmbeddedEngine(tiny("qwen3"), dtype="float32", device="cpu")
    episode = Episode(engine, [3, 4], max_new_tokens=5)
    with MegatronWorker({"model": {"path": tiny("qwen3"), "dtype": "float32"}, "temperature": 0.5}) as worker:
        worker.update_weights(engine)
        asyncio.run(episode.generate())
        [wanted] = worker.compute_logps([episode.sample()])
    torch.testing.assert_close(episode.sample().rollout_logprobs, wanted, rtol=0, atol=1e-5)


def test_an_episodes_logprobs_are_those_of_the_whole_conversation(tiny):
    episode = Episode(EmbeddedEngine(tiny("qwen3"), dtype="float32", device="cpu"), [3, 4], max_new_tokens=20)
    for observed in ([7, 8], [9], []):
        asyncio.run(episode.generate(max_new_tokens=3))
        episode.observe(observed)
    sample = episode.sample()
    [wanted] = reference.logprobs(reference.load(tiny("qwen3")), [sample])
    torch.testing.assert_close(sample.rollout_logprobs, wanted.detach(), rtol=0, atol=1e-5)


def test_each_position_keeps_the_routes_of_its_first_turn_with_an_engine_that_knows_only_the_documented_calls():
    class Own(Scripted):
        async def complete(
            self, prompt, *, max_new_tokens, temperature=1.0, stop_token_ids=None, return_routes=False, affinity=None
        ):
            [[turn]] = self.generate([prompt])
            rows = len(prompt) + len(turn.tokens) - 1
            return replace(turn, routed_experts=np.full((rows, 1, 1), 200 * turn.weight_version, dtype=np.int32))

    episode, earlier = Episode(Own([5, 6], [9], [9]), [3], max_new_tokens=9, return_routes=True), []
    for observed in ([7, 8], [], [2]):
        earlier.append(weakref.ref(asyncio.run(episode.generate()).routed_experts))
        episode.observe(observed)
    assert episode.sample().routed_experts.flatten().tolist() == [0, 0, 200, 200, 200, 400]
    gc.collect()
    assert [routes() is not None for routes in earlier] == [False, False, True]
    assert earlier[-1]().tolist() == episode.sample().routed_experts.tolist()


def test_an_episodes_routes_on_the_embedded_engine_are_those_of_the_whole_conversation(tiny):
    engine = EmbeddedEngine(tiny("moe"), dtype="float32", device="cpu")
    episode = Episode(engine, [3, 4], max_new_tokens=20, return_routes=True)
    for observed in ([7, 8], [], [9]):
        asyncio.run(episode.generate(max_new_tokens=3))
        episode.observe(observed)
    sample = episode.sample()
    [[whole]] = engine.generate([[3, 4, *sample.response[:-1].tolist()]], max_new_tokens=1, return_routes=True)
    assert torch.equal(sample.routed_experts, whole.routed_experts)


async def one_turn(episode, task):
    await episode.generate()
    return episode.sample()


@pytest.mark.parametrize("function", [None, "tests.rollout.test_episode:one_turn"])
def test_the_trainer_gets_the_samplers_tokens_and_not_their_text_encoded_again(tmp_path, monkeypatch, function):
    core = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 2, "b": 3, "ab": 4}, [("a", "b")]))
    core.post_processor, core.decoder = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)]), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "<s>{{ messages[0].content }}"
    tokenizer.save_pretrained(save_model(tmp_path / "model", "llama"))
    assert tokenizer.encode(tokenizer.decode([2, 3]), add_special_tokens=False) == [4]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "b"}))
    trained = []
    monkeypatch.setattr("megatron_rl.trainer.rollouts.EmbeddedEngine", lambda *_, **__: Scripted([2, 3]))
    monkeypatch.setattr("megatron_rl.MegatronWorker.train_step", lambda _, samples, loss: trained.extend(samples) or {})
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 1, "function": function}
    sections = {"data": {"path": tmp_path / "rows.jsonl"}, "rollout": rollout, "loss": {"name": "sft"}}
    with in_this_process():
        train(
            RunConfig(
                model={"path": tmp_path / "model"}, device="cpu", steps=1, output_dir=tmp_path / "out", **sections
            )
        )
    assert [(sample.prompt.tolist(), sample.response.tolist()) for sample in trained] == [([0, 3], [2, 3])]
