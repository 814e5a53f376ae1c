"""Real clients and a real model behind `Episode.serve`."""

import asyncio
import json

import pytest
import torch

from megatron_rl import MegatronWorker
from megatron_rl.losses import SFTLoss
from megatron_rl.rollout import EmbeddedEngine, Episode
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.loop import train
from tests.support import agents
from tests.support.runs import in_this_process, read_metrics


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return agents.save_caller(tmp_path_factory.mktemp("caller"))


def test_an_agents_samples_agree_with_the_trainer_and_share_their_prefixes(caller):
    engine, tokenizer = EmbeddedEngine(caller, dtype="float32", device="cpu"), agents.chunk_tokenizer()
    episode = Episode(engine, [], max_new_tokens=200, return_routes=True)

    async def branch():
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": agents.QUESTION}]
        async with episode.serve(tokenizer) as base_url, agents.client_of(base_url) as client:
            history = [*messages]
            for result in "36":  # packing shares no stretch of under 16 tokens
                reply = (await agents.ask(client, history, tools=agents.TOOLS)).choices[0].message
                history += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result}]
            for result in "456":
                history[-1]["content"] = result
                await agents.ask(client, history, tools=agents.TOOLS, max_tokens=4)
            summary = [*messages, {"role": "user", "content": "12"}]
            await agents.ask(client, summary, tools=agents.TOOLS, max_tokens=4)

    with MegatronWorker({"model": {"path": caller, "dtype": "float32"}, "temperature": agents.TEMPERATURE}) as worker:
        worker.update_weights(engine)
        for stream in (False, True):
            asyncio.run(agents.assert_three_calls_make_one_sample(engine, worker, stream=stream))
        asyncio.run(branch())
        samples = episode.samples()
        for sample, wanted in zip(samples, worker.compute_logps(samples), strict=True):
            torch.testing.assert_close(sample.rollout_logprobs, wanted, rtol=0, atol=1e-4)
        metrics = worker.train_step(samples, SFTLoss())
    assert len(samples) == 4
    assert sum(int(sample.trained.sum()) for sample in samples) == sum(len(turn.tokens) for turn in episode.turns)
    read = [(*sample.prompt.tolist(), *sample.response[:-1].tolist()) for sample in samples]
    assert metrics["tokens/computed"] == len({one[: end + 1] for one in read for end in range(len(one))})


def test_the_example_trains_an_agent_of_pydantic_ai(caller, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": agents.QUESTION, "answer": 7}))
    rollout = {"function": "examples.agent:rollout", "prompts_per_step": 1, "samples_per_prompt": 20}
    config = RunConfig(
        model={"path": caller, "dtype": "float32"},
        device="cpu",
        temperature=agents.TEMPERATURE,
        data={"path": tmp_path / "rows.jsonl"},
        reward={"name": "last_number"},
        # The response has 66 tokens, so the agent's own prompt must not count against this.
        rollout=rollout | {"max_new_tokens": 66},
        steps=1,
        output_dir=tmp_path / "out",
    )
    with in_this_process():
        train(config)
    [line] = read_metrics(tmp_path / "out")
    assert line["tokens/generated"] == 20 * (3 * 9 + 3)
    assert line["logprob_gap/max"] < 1e-4
    assert 0 < line["reward/mean"] < 1
    assert line["grad_norm"] > 0
