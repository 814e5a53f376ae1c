"""An agent on the real `openai` client, and a tiny model that has learned to call its tool three times."""

import json
import random
from functools import partial
from importlib.resources import files

import torch
import transformers
from openai import AsyncOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import Tokenizer, decoders, models

from megatron_rl.rollout import Episode
from tests.support.models import VOCAB, save_model

QUESTION = "What is 1 + 2 + 3 + 1?"
TEMPERATURE = 0.4  # at which the model's chance of a wrong mark is negligible, while its digits stay random
_NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
_ADD = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": _NUMBERS}}
TOOLS = [{"type": "function", "function": _ADD}]
# The model spaces its JSON as no client would, so a history that is encoded again has other tokens.
_CALL = ['<tool_call>\n{"name":"add","arguments":{"a":', ' ,"b":', "}}\n</tool_call>"]


def chunk_tokenizer():
    """Qwen3's chat template, on the tiny models' vocabulary. Each stretch of other text is one unknown token."""
    words = ["?", "<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_response>", "</tool_response>", *_CALL]
    words += ["Done: ", *"0123456789"]
    words += [f"<unused{at}>" for at in range(len(words), VOCAB)]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="?"))
    core.add_tokens(words[1:])
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text()
    return tokenizer


def conversation(tokenizer, thoughts, answer):
    """Return the tokens of the whole exchange, in which the model has thought one digit before each call."""
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    text = tokenizer.apply_chat_template(asked, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    for (a, b), thought in zip([(1, 2), (3, 3), (6, 1)], thoughts, strict=True):
        text += f"<think>{thought}</think>{_CALL[0]}{a}{_CALL[1]}{b}{_CALL[2]}<|im_end|>\n"
        text += f"<|im_start|>user\n<tool_response>\n{a + b}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    return tokenizer.encode(f"{text}Done: {answer}<|im_end|>", add_special_tokens=False)


def save_caller(folder):
    """It has the shapes of the shared SGLang server "moe". Its thoughts are random digits, and its answer 7 or 8."""
    path, tokenizer, draw = save_model(folder, "moe", intermediate_size=64), chunk_tokenizer(), random.Random(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=120)
    for _ in range(120):
        batch = torch.tensor([conversation(tokenizer, draw.choices(range(4), k=3), answer) for answer in (7, 8, 7, 8)])
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


async def ask(client, messages, *, stream=False, **options):
    """Return the completion, which the client's own helper puts together if it is streamed."""
    create = partial(client.chat.completions.create, model="any", messages=messages, **options)
    if not stream:
        return await create()
    state, usage = ChatCompletionStreamState(), {"include_usage": True}
    async for chunk in await create(stream=True, stream_options=usage):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def client_of(base_url, **options):
    return AsyncOpenAI(base_url=base_url, api_key="unused", **options)


async def assert_three_calls_make_one_sample(engine, worker, *, stream):
    tokenizer, sums, thoughts = chunk_tokenizer(), [], []
    episode = Episode(engine, [], max_new_tokens=200, return_routes=True)
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    async with episode.serve(tokenizer) as base_url, client_of(base_url) as client:
        biased = {"temperature": 2.0, "top_p": 0.1, "seed": 1, "frequency_penalty": 2.0, "logit_bias": {"5": 100}}
        while (
            reply := (await ask(client, messages, tools=TOOLS, stream=stream, **biased)).choices[0].message
        ).tool_calls:
            [call] = reply.tool_calls
            sums.append(sum(json.loads(call.function.arguments).values()))
            thoughts.append(reply.reasoning_content)
            messages += [reply.model_dump(exclude={"reasoning_content"})]
            messages += [{"role": "tool", "tool_call_id": call.id, "content": str(sums[-1])}]
    [sample] = episode.samples()
    assert sums == [3, 6, 7]
    assert [*sample.prompt.tolist(), *sample.response.tolist()] == conversation(tokenizer, thoughts, reply.content[-1])
    assert sample.response[sample.trained].tolist() == [token for turn in episode.turns for token in turn.tokens]
    assert sample.extra == {"stopped": True}
    assert sample.rollout_logprobs.min() < -0.3
    for wanted in worker.compute_logps([sample]) + worker.compute_logps([sample.replace(routed_experts=None)]):
        torch.testing.assert_close(sample.rollout_logprobs, wanted, rtol=0, atol=1e-4)
    return sample
