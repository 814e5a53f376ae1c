"""`Episode.serve` with the real `openai` client, published chat templates, and an engine that says what it is told."""

import asyncio
import gc
import json
import logging
import threading
import weakref
from contextlib import asynccontextmanager, suppress
from functools import cache

import httpx
import openai
import pytest
import torch

from megatron_rl import InputError, RolloutError
from megatron_rl.rollout import Completion, Episode, RolloutEngine
from megatron_rl.trainer.data import DataConfig, PromptFile
from tests.support import agents
from tests.support.templates import byte_tokenizer

END = "<|im_end|>"
QUESTION = {"role": "user", "content": "Question"}
ARGUMENTS = {"text": "  é\nb", "count": 2}
_PROPERTIES = {"text": {"type": "string", "description": "T"}, "count": {"type": "integer", "description": "C"}}
_ACT = {"name": "act", "description": "Act.", "parameters": {"type": "object", "properties": _PROPERTIES}}
TOOLS = [{"type": "function", "function": _ACT}]
CALL = f'<tool_call>\n{{"name": "act", "arguments": {json.dumps(ARGUMENTS)}}}\n</tool_call>'
tokenizer_of = cache(byte_tokenizer)


class Says(RolloutEngine):
    """Each reply is a text, or a coroutine function that returns one. A row of routes holds the request's number."""

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.prompts = tokenizer, iter(replies), []

    async def complete(self, prompt, *, max_new_tokens, temperature, stop_token_ids, affinity, return_routes, stop=()):
        self.prompts.append(prompt)
        number, text = len(self.prompts), next(self.replies)
        text = text if isinstance(text, str) else await text()
        text = text[: min((text.index(one) + len(one) for one in stop if one in text), default=None)]
        whole = self.tokenizer.encode(text, add_special_tokens=False)
        tokens = whole[:max_new_tokens]
        return Completion(
            tokens=tokens,
            logprobs=[-float(number)] * len(tokens),
            stop_reason="stop" if tokens == whole else "length",
            weight_version=number,
            routed_experts=torch.full((len(prompt) + len(tokens) - 1, 1, 1), number) if return_routes else None,
        )

    generate = load_weights = None


class Served:
    def __init__(self, *replies, template="qwen3", eos=END, limit=5000, **options):
        self.tokenizer = tokenizer_of(template, eos)
        self.engine = Says(self.tokenizer, replies)
        self.episode = Episode(self.engine, [], max_new_tokens=limit, **options)

    @asynccontextmanager
    async def __call__(self, **options):
        http = openai.DefaultAsyncHttpxClient(verify=False)  # which spares loading the certificates
        async with self.episode.serve(self.tokenizer, **options) as self.url, http:
            self.client = agents.client_of(self.url, http_client=http)
            yield

    async def ask(self, *messages, **options):
        self.completion = await agents.ask(self.client, list(messages), **options)
        return self.completion.choices[0].message

    def texts(self):
        """Return each sample's whole text, and check that each turn is trained once, after the tokens that it read."""
        samples, trained = self.episode.samples(), []
        wholes = [torch.cat([sample.prompt, sample.response]).tolist() for sample in samples]
        for sample, whole in zip(samples, wholes, strict=True):
            numbers = sorted({-int(logprob) for logprob in sample.rollout_logprobs[sample.trained]})
            assert sample.weight_version == numbers[0]
            for number in numbers:
                at = (len(sample.prompt) + (sample.rollout_logprobs == -number).nonzero().flatten()).tolist()
                assert whole[: at[0]] == self.engine.prompts[number - 1]
                trained.append((number, [whole[one] for one in at]))
        assert sorted(trained) == sorted((turn.weight_version, turn.tokens) for turn in self.episode.turns)
        return [self.tokenizer.decode(whole) for whole in wholes]


def asynchronous(test):
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 120))

    run.__wrapped__, run.__name__ = test, test.__name__
    return run


def user(text):
    return {"role": "user", "content": text}


def results(reply):
    return [{"role": "tool", "tool_call_id": call.id, "content": "Result"} for call in reply.tool_calls]


_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_HERMES = f'<tool_call>\n{{"name": "act", "arguments": {_JSON}}}\n</tool_call>'
_XML = "<tool_call>\n<function=act>\n<parameter=text>\n  é\nb\n</parameter>\n<parameter=count>\n2\n</parameter>\n"
_XML += "</function>\n</tool_call>"
_GLM = "<tool_call>act|<arg_key>text</arg_key>|<arg_value>  é\nb</arg_value>|<arg_key>count</arg_key>|"
_GLM += "<arg_value>2</arg_value>|</tool_call>"
_GEMMA = '<|tool_call>call:act{count:2,text:<|"|>  é\nb<|"|>}<tool_call|>'
_HARMONY = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
# A template, the tokenizer's end token, a turn that calls the tool, how often it does so, and a turn that answers.
FAMILIES = [
    ("qwen2_5", END, f"{_HERMES}\n{_HERMES}{END}", 2, f"Answer{END}"),
    ("qwen3", END, f"<think>\nHm\n</think>\n\n{_HERMES}\n{_HERMES}{END}", 2, f"Answer{END}"),
    ("qwen3_coder", END, f"{_XML}\n{_XML}{END}", 2, f"Answer{END}"),
    ("qwen3_5_think", END, f"Hm\n</think>\n\n{_XML}\n{_XML}{END}", 2, f"Hm\n</think>\n\nAnswer{END}"),
    ("nemotron_3_nano", END, f"Hm\n</think>\n{_XML}\n{END}", 1, f"Hm\n</think>\nAnswer{END}"),
    ("glm4moe", "</s>", "\n<think>Hm</think>\n" + _GLM.replace("|", "\n") + "<|observation|>", 1, "Answer<|user|>"),
    ("glm5", "</s>", f"Hm</think>{_GLM.replace('|', '') * 2}<|observation|>", 2, "Hm</think>Answer<|user|>"),
    (
        "gptoss",
        "<|return|>",
        f"{_HARMONY} to=functions.act<|channel|>commentary json<|message|>{_JSON}<|call|>",
        1,
        f"{_HARMONY}<|channel|>final<|message|>Answer<|return|>",
    ),
    ("llama3_1", "<|eot_id|>", f'{{"name": "act", "parameters": {_JSON}}}<|eot_id|>', 1, "Answer<|eot_id|>"),
    ("mistral_medium_3_5", "</s>", f"[THINK]Hm[/THINK]{f'[TOOL_CALLS]act[ARGS]{_JSON}' * 2}</s>", 2, "Answer</s>"),
    ("gemma4", "<turn|>", f"<|channel>thought\nHm\n<channel|>{_GEMMA * 2}<|tool_response>", 2, "Answer<turn|>"),
]


@pytest.mark.parametrize(("template", "eos", "calling", "count", "answering"), FAMILIES, ids=[f[0] for f in FAMILIES])
@asynchronous
async def test_a_familys_calls_are_read_and_its_history_is_what_its_template_writes(
    template, eos, calling, count, answering
):
    served, messages = Served(calling, calling, answering, answering, template=template, eos=eos), [QUESTION]
    reasoning, whole = "Hm" if "Hm" in calling else None, [QUESTION]
    async with served():
        for stream in (False, True):
            reply = await served.ask(*messages, tools=TOOLS, stream=stream)
            calls = [(call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls]
            assert (reply.content, calls) == (None, [("act", ARGUMENTS)] * count)
            assert getattr(reply, "reasoning_content", None) == reasoning
            assert served.completion.choices[0].finish_reason == "tool_calls"
            messages += [reply.model_dump(exclude={"reasoning_content"}), *results(reply)]
            calls = [{"id": call.id, "function": {"name": "act", "arguments": ARGUMENTS}} for call in reply.tool_calls]
            thought = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
            whole += [{"role": "assistant", "content": "", "tool_calls": calls, **thought}, *results(reply)]
        reply = await served.ask(*messages, tools=TOOLS)
        assert (reply.content, reply.tool_calls) == ("Answer", None)
        await served.ask(*messages, reply, user("More"), tools=TOOLS)

    def write(messages):
        return served.tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)

    after = write([QUESTION, {"role": "assistant", "content": "Answer"}, user("More")]).rpartition("Answer")[2]
    after = after.removeprefix(answering.partition("Answer")[2])
    assert served.texts() == [write(whole) + answering + after + answering]


@asynchronous
async def test_llamas_own_end_of_a_call_takes_the_place_of_the_templates():
    call = f'<|python_tag|>{{"name": "act", "parameters": {_JSON}}}<|eom_id|>'
    served = Served(call, "Answer<|eot_id|>", template="llama3_1", eos="<|eot_id|>")
    async with served():
        reply = await served.ask(QUESTION, tools=TOOLS)
        await served.ask(QUESTION, reply, *results(reply), tools=TOOLS)
    [text] = served.texts()
    assert f"{call}<|start_header_id|>ipython" in text


@asynchronous
async def test_a_call_with_an_argument_that_is_never_closed_is_content():
    said = _XML.replace("2\n</parameter>", "2")
    served = Served(f"{said}{END}", template="qwen3_coder")
    async with served():
        reply = await served.ask(QUESTION, tools=TOOLS)
    assert (reply.content, reply.tool_calls) == (said, None)


def _deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


@pytest.mark.parametrize(
    "written",
    [
        _deepseek(
            "<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>NAME\n```json\nJSON\n```<|tool_call_end|>"
        ),
        _deepseek("<|tool_calls_begin|><|tool_call_begin|>NAME<|tool_sep|>JSON<|tool_call_end|><|tool_calls_end|>"),
        _deepseek('<|DSML| calls>\n<|DSML| invoke name="NAME">\n<|DSML| parameter name="key" string="true">VALUE')
        + _deepseek("</|DSML| parameter>\n</|DSML| invoke>\n</|DSML| calls>"),
        "<|tool_calls_section_begin|><|tool_call_begin|>ID<|tool_call_argument_begin|>JSON<|tool_call_end|>",
        '<minimax:tool_call><invoke name="NAME"><parameter name="key">VALUE</parameter></invoke></minimax:tool_call>',
    ],
    ids=["deepseek-v3", "deepseek-v3.1", "dsml", "kimi", "minimax"],
)
@asynchronous
async def test_the_syntax_of_calls_is_found_from_what_a_template_writes(written):
    def fill(*values):
        text = written
        for mark, value in zip(("NAME", "JSON", "VALUE", "ID"), values, strict=True):
            text = text.replace(mark, value)
        return text

    call = fill(
        "{{ c.function.name }}", "{{ c.function.arguments|tojson }}", "{{ c.function.arguments.key }}", "{{ c.id }}"
    )
    template = "{{ tools }}{% for m in messages %}{{ m.content or '' }}{% for c in m.tool_calls %}" + call
    template += "{% endfor %}</s>{% endfor %}"
    turn = "First" + fill("act", '{"key": "b"}', "b", "functions.act:0") + "</s>"
    served = Served(turn, "Answer</s>", template=template, eos="</s>")
    async with served():
        reply = await served.ask(QUESTION, tools=TOOLS)
        await served.ask(QUESTION, reply, *results(reply), tools=TOOLS)
    [call] = reply.tool_calls
    assert (reply.content, call.function.name, call.function.arguments) == ("First", "act", '{"key": "b"}')
    assert (call.id == "functions.act:0") == ("ID" in written)
    assert served.texts() == [f"{TOOLS}Question</s>{turn}Result</s>Answer</s>"]


@asynchronous
async def test_tools_are_refused_without_a_template_that_writes_them_and_a_parser_that_reads_the_calls():
    served = Served(f"Text <function_calls>act{_JSON}</function_calls>{END}", f"{CALL}{END}", template="smollm2")
    async with served():
        with pytest.raises(openai.BadRequestError, match="leaves out `tools`"):
            await served.ask(QUESTION, tools=TOOLS)
    with pytest.raises(InputError, match=r"taken no turn.*leaves out `tools`"):
        served.episode.samples()
    olmo = tokenizer_of("olmo3_instruct").chat_template
    async with served(chat_template=olmo):
        with pytest.raises(openai.BadRequestError, match="No parser is known"):
            await served.ask(QUESTION, tools=TOOLS)
    calls = {"open_pattern": r"<function_calls>(?P<name>\w+)", "close": "</function_calls>", "content": "json"}
    calls |= {"repeats": True, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
    own = {"start_anchor": "<|im_start|>assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    async with served(chat_template=olmo, response_template=own):
        reply = await served.ask(QUESTION, tools=TOOLS)
        assert (reply.content, reply.tool_calls[0].function.arguments) == ("Text", _JSON)
    with pytest.raises(InputError, match="response_template cannot be used"):
        await served(response_template={"fields": {}}).__aenter__()


@pytest.mark.parametrize(
    ("said", "options"),
    [
        ('<tool_call>{"name": "act", "arguments": {</tool_call>', {}),
        ("<tool_call>[1]</tool_call>", {}),
        ('<tool_call>{"name": 3}</tool_call>', {}),
        ('<tool_call>{"name": "act", "arguments": {"a": NaN}}</tool_call>', {}),
        (r'<tool_call>{"name": "act", "arguments": {"a": "\ud800"}}</tool_call>', {}),
        (CALL, {"tool_choice": "none"}),
        (CALL, {"tools": None}),
        (CALL, {"max_tokens": len(f"<think>Hm</think>{CALL}")}),
    ],
)
@asynchronous
async def test_a_call_that_is_malformed_unwanted_or_cut_off_is_content_and_is_trained(said, options):
    served, options = Served(f"<think>Hm</think>{said}{END}", f"Answer{END}"), {"tools": TOOLS, **options}
    async with served():
        reply = await served.ask(QUESTION, **options)
        assert (reply.content, reply.reasoning_content, reply.tool_calls) == (said, "Hm", None)
        await served.ask(QUESTION, reply, user("Again"), **options)
    [text] = served.texts()
    assert text.endswith(f"{said}{END}\n<|im_start|>user\nAgain{END}\n<|im_start|>assistant\nAnswer{END}")


@asynchronous
async def test_a_history_goes_on_however_the_client_stores_it_and_in_a_later_block():
    served = Served(*[f"<think>Hm</think>\n\nSure \n{CALL}{END}"] * 4, f"Answer{END}")
    function = {"name": "act", "arguments": json.dumps(dict(reversed(ARGUMENTS.items())), indent=1)}
    calls = {"role": "assistant", "tool_calls": [{"id": "mine", "type": "function", "function": function}]}
    forms = [
        calls | {"content": "Sure", "refusal": None, "audio": None, "name": "agent"},
        calls | {"content": [{"type": "text", "text": "Su"}, {"type": "text", "text": "re\n"}]},
        calls | {"content": "<think>\nHm\n</think>\n\nSure"},
        calls | {"content": "Sure", "reasoning": "Hm"},
    ]
    for count in range(5):
        start = [{"role": ["system", "developer"][count % 2], "content": "Rules"}, QUESTION]
        result = {"role": "tool", "tool_call_id": "mine", "content": [{"type": "text", "text": "Result"}]}
        async with served():
            await served.ask(*start, *[one for form in forms[4 - count :] for one in (form, result)], tools=TOOLS)
    [text] = served.texts()
    assert text.count("<think>Hm</think>") == 4


@pytest.mark.parametrize(("kept", "added"), [("a = 1", ""), ("a = 1</code>", ""), ("a = 1</code>\nRuns", "\nRuns")])
@asynchronous
async def test_a_turn_that_ends_on_a_stop_string_goes_on_with_the_templates_end(kept, added):
    served = Served(f"a = 1</code> and more{END}", f"Answer{END}")
    async with served():
        reply = await served.ask(QUESTION, stop=["", "</code>"])
        assert (reply.content, served.completion.choices[0].finish_reason) == ("a = 1", "stop")
        await served.ask(QUESTION, {"role": "assistant", "content": kept}, user("1"), stop=END)
    [text] = served.texts()
    assert text.endswith(f"\na = 1</code>{added}{END}\n<|im_start|>user\n1{END}\n<|im_start|>assistant\nAnswer{END}")


@asynchronous
async def test_any_other_request_starts_a_sample_that_shares_the_tokens_and_routes_of_its_start():
    served = Served(*[f"<think>{at}</think>Reply {at}{END}" for at in range(1, 10)], return_routes=True, group=3)
    async with served():
        first = await served.ask(QUESTION)
        second = await served.ask(QUESTION, first, user("Next"))
        await served.ask(user("Quest of a sub-agent"))
        await served.ask(QUESTION, first, user("Never mind"))
        await served.ask(QUESTION, {"role": "assistant", "content": "Reply 1, edited"}, user("Next"))
        await served.ask(QUESTION, first, user("Next"), second, user("Choose"), n=2, stream=True)
        chosen = served.completion.choices[1].message
        await served.ask(QUESTION, first, user("Next"), second, user("Choose"), chosen, user("End"))
    thoughts = [[part[0] for part in text.split("<think>")[1:]] for text in served.texts()]
    assert thoughts == [[*"3"], [*"14"], [*"5"], [*"126"], [*"1278"]]
    samples = served.episode.samples(reward=1.0)
    assert [(sample.group, sample.extra) for sample in samples] == [(3, {"stopped": True, "reward": 1.0})] * 5
    routes = {}
    for sample in samples:
        tokens, rows = torch.cat([sample.prompt, sample.response]).tolist(), sample.routed_experts.flatten()
        assert len(rows) == len(tokens) - 1
        assert rows[len(sample.prompt) - 1 :][sample.trained].equal((-sample.rollout_logprobs[sample.trained]).byte())
        for at, row in enumerate(rows.tolist()):
            assert routes.setdefault(tuple(tokens[: at + 1]), row) == row or row == 7
    with pytest.raises(InputError, match="5 samples"):
        served.episode.sample()


@asynchronous
async def test_replies_that_say_the_same_are_told_apart_by_their_ids_and_their_reasoning():
    served = Served(*[f"<think>{at}</think>{said}{END}" for at, said in enumerate([CALL, CALL, "a", "a", "b", "c"])])
    async with served():
        first = [await served.ask(QUESTION, tools=TOOLS) for _ in range(4)]
        await served.ask(QUESTION, first[0].model_dump(exclude={"reasoning_content"}), *results(first[0]), tools=TOOLS)
        await served.ask(QUESTION, first[2], user("Next"), tools=TOOLS)
    assert [[part[0] for part in text.split("<think>")[1:]] for text in served.texts()] == [
        ["1"],
        ["3"],
        [*"04"],
        [*"25"],
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "reason"),
    [({"limit": 500, "context_tokens": 90}, "a sample may have 90"), ({"limit": 80}, "may have 80")],
)
@asynchronous
async def test_an_exhausted_budget_is_the_context_length_error_and_cuts_the_episode_off(stream, options, reason):
    served = Served(*[f"Answer{END}"] * 2, **options)
    async with served():
        reply = await served.ask(QUESTION)
        with pytest.raises(openai.BadRequestError, match=reason) as caught:
            await served.ask(QUESTION, reply, user("a" * 60), stream=stream)
        assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")
        with pytest.raises(openai.BadRequestError, match=r"context length.* characters"):
            await served.ask(QUESTION, reply, user("a" * 10_000), stream=stream)
        assert served.episode.has_overflowed
        await served.ask(user("Summary"))
        assert [sample.extra["stopped"] for sample in served.episode.samples()] == [True, True]
        await served.ask(user("a" * 100))  # the block ends here, as an agent would end it
        pytest.fail("The request was answered.")
    assert [sample.extra["stopped"] for sample in served.episode.samples()] == [False, False]


@asynchronous
async def test_each_limit_ends_a_turn_and_an_agent_that_starts_over_for_ever():
    served = Served(*[f"Answer{END}"] * 20, limit=40, context_tokens=1000)
    async with served():
        reply = await served.ask(user("a" * 500), max_completion_tokens=3)
        assert (reply.content, served.completion.choices[0].finish_reason) == ("Ans", "length")
        assert served.completion.usage.total_tokens == len(served.engine.prompts[0]) + 3
        with pytest.raises(openai.BadRequestError, match="max_new_tokens is 40"):
            await served.ask(user("a" * 500), reply, user("a" * 30))
        while True:
            await served.ask(QUESTION, max_tokens=10**6)
    assert [len(turn.tokens) for turn in served.episode.turns] == [3, 7, 7, 7, 7, 7, 2]
    async with served(max_sampled_tokens=44):
        await served.ask(QUESTION, n=2)
    assert [len(turn.tokens) for turn in served.episode.turns[7:]] == [2, 2]


@asynchronous
async def test_an_agents_own_error_passes_unless_the_episode_is_cut_off_after_a_turn():
    served = Served(f"Answer{END}", limit=50)
    with pytest.raises(openai.BadRequestError):
        async with served():
            await served.ask(user("a" * 50))
    with pytest.raises(KeyError):
        async with served():
            {}[(await served.ask(QUESTION)).content]


@asynchronous
async def test_a_refusal_cuts_the_episode_off_though_another_request_is_answered_after_it():
    served = Served(f"Answer{END}", limit=50)
    async with served():
        [refusal] = await asyncio.gather(served.ask(user("a" * 50)), return_exceptions=True)
        await served.ask(QUESTION)
        wrapped = RuntimeError("The sub-agent failed.")
        wrapped.__cause__ = refusal
        raise ExceptionGroup("Sub-agents", [refusal, wrapped])
    assert served.episode.sample().extra == {"stopped": False}


@asynchronous
async def test_another_error_of_a_cut_off_episode_is_shown_and_an_engines_is_raised():
    served = Served(f"Answer{END}")
    with pytest.warns(UserWarning, match=r"raised KeyError at .*test_serve.py, line"):
        async with served():
            {}[(await served.ask(QUESTION, max_tokens=3)).content]
    assert served.episode.sample().extra["dropped_error"].endswith(": 'Ans'")
    with pytest.raises(ExceptionGroup):
        async with served():
            raise ExceptionGroup("Tasks", [RolloutError("The replica is gone.")])


@asynchronous
async def test_an_episodes_routes_are_freed_without_a_garbage_collection():
    served, freed = Served(*[f"Answer{END}"] * 2, limit=100, return_routes=True), threading.Event()
    gc.disable()
    try:
        async with served(), httpx.AsyncClient(verify=False) as http:
            messages = [QUESTION]
            for status, size in [(200, 1), (200, 100), (400, 1)]:
                sent = await http.post(f"{served.url}/chat/completions", json={"messages": messages})
                assert sent.status_code == status
                messages += [{"role": "assistant", "content": "Answer"}, user("a" * size)]
        weakref.finalize(served.episode._served.tree.turns[0].routes, freed.set)
        del served.episode
        assert await asyncio.to_thread(freed.wait, 10)
    finally:
        gc.enable()


@pytest.mark.parametrize("stream", [False, True])
@asynchronous
async def test_an_engines_failure_is_raised_after_an_agent_that_swallows_it(stream):
    async def fail():
        raise RolloutError("The replica is gone.")

    served, seen = Served(fail), []

    async def play():
        async with served():
            for _ in range(2):
                try:
                    await served.ask(QUESTION, stream=stream)
                except openai.APIError as error:
                    seen.append(error.type)

    with pytest.raises(RolloutError, match="replica is gone"):
        await play()
    assert (seen, len(served.engine.prompts)) == (["server_error"] * 2, 1)


@pytest.mark.parametrize("leaving", ["request", "stream", "block"])
@asynchronous
async def test_a_turn_that_nobody_waits_for_is_cancelled_and_is_not_trained(leaving, monkeypatch):
    monkeypatch.setattr("megatron_rl.rollout.chat.server.KEEP_ALIVE_SECONDS", 0.01)
    started, cancelled = threading.Event(), threading.Event()

    async def hang():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    served = Served(hang, f"Answer{END}")
    async with httpx.AsyncClient(timeout=None, verify=False) as http:
        async with served():
            body = {"messages": [QUESTION], "stream": leaving == "stream"}
            request = http.build_request("POST", f"{served.url}/chat/completions", json=body)
            waiting = asyncio.create_task(http.send(request, stream=True))
            assert await asyncio.to_thread(started.wait, 60)
            await served.ask(QUESTION)
            assert served.episode.is_generating
            if leaving == "stream":
                assert await anext((await waiting).aiter_lines()) == ": generating"
                await (await waiting).aclose()
            elif leaving == "request":
                waiting.cancel()
            assert leaving == "block" or await asyncio.to_thread(cancelled.wait, 60)
        assert await asyncio.to_thread(cancelled.wait, 60)
        with suppress(asyncio.CancelledError):
            assert (await waiting).status_code == (404 if leaving == "block" else 200)
    assert [turn.weight_version for turn in served.episode.turns] == [2]
    assert len(served.texts()) == 1


@asynchronous
async def test_one_loopback_server_gives_each_episode_a_secret_url_that_dies_with_it(caplog):
    caplog.set_level(logging.DEBUG)
    one, other = Served(f"One{END}"), Served(f"Other{END}")
    async with one(), other():
        # A synchronous client blocks this loop, and not the server's.
        client = openai.OpenAI(base_url=one.url, api_key="unused")
        assert client.chat.completions.create(model="any", messages=[QUESTION]).choices[0].message.content == "One"
        assert [model.id for model in client.models.list()] == ["policy"]
        assert (await other.ask(QUESTION)).content == "Other"
        with pytest.raises(openai.NotFoundError, match="only POST /chat/completions"):
            client.responses.create(model="any", input="Question")
    (server, secret, _), (same, another, _) = one.url.rsplit("/", 2), other.url.rsplit("/", 2)
    assert server == same
    assert server.startswith("http://127.0.0.1:")
    assert len(secret) >= 32
    assert secret != another
    with client, pytest.raises(openai.NotFoundError, match="may have ended"):
        client.chat.completions.create(model="any", messages=[QUESTION])
    logged = [record for record in caplog.records if not record.name.startswith(("openai", "httpx", "httpcore"))]
    assert not any(secret in record.getMessage() for record in logged)


@asynchronous
async def test_a_bad_request_is_refused_in_openais_form_and_leaves_the_episode_usable():
    served, image = Served(f"Answer{END}", template="gemma3", eos=END), [{"type": "image_url", "image_url": {}}]
    cases = [
        ({"messages": []}, "messages"),
        ({"messages": [user(image)]}, "messages.0.content"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        ({"messages": [QUESTION, QUESTION]}, "messages"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"functions": [_ACT]}, "functions"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ]
    async with served():
        for fields, param in cases:
            with pytest.raises(openai.BadRequestError) as caught:
                await served.ask(QUESTION, extra_body=fields)
            assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
        assert httpx.post(f"{served.url}/chat/completions", content="{").json()["error"]["param"] is None
        await served.ask(QUESTION)
    assert len(served.texts()) == 1


@asynchronous
async def test_the_runs_and_the_rows_template_variables_reach_the_requests(tmp_path):
    row = {"prompt": "Question", "tools": TOOLS, "chat_template_kwargs": {"b": "row"}}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    run = {"system_prompt": "Rules", "chat_template_kwargs": {"a": "run", "b": "run", "c": "run"}}
    data = PromptFile(DataConfig(path=tmp_path / "rows.jsonl", **run))
    data.chat(prompt := data.rows[0].prompt)[0][-1]["content"] = "Changed by an earlier episode"
    messages, tools, variables = data.chat(prompt)
    assert (messages, tools) == ([{"role": "system", "content": "Rules"}, QUESTION], TOOLS)
    template = "{{ a }} {{ b }} {{ c }} {{ reasoning_effort }} "
    served = Served("Answer</s>", template=template, eos="</s>", chat_template_kwargs=variables)
    async with served():
        await served.ask(*messages, reasoning_effort="low", extra_body={"chat_template_kwargs": {"c": "client"}})
    assert served.texts() == ["run row client low Answer</s>"]
