"""What the model reads and is trained on, against what transformers writes with published chat templates."""

import csv
import json
import random

import datasets
import pyarrow.parquet
import pytest
import trl

from megatron_rl import InputError
from megatron_rl.trainer.data import DataConfig, PromptFile
from tests.support.templates import byte_tokenizer

END = "<|im_end|>"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(name, arguments, content=""):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}
    return turn("assistant", content, tool_calls=[call])


def schema(name, *parameters):
    properties = {key: {"type": "string", "description": f"The {key}."} for key in parameters}
    function = {"name": name, "description": "Acts.", "parameters": {"type": "object", "properties": properties}}
    return {"type": "function", "function": function}


ASK, REPLY, OTHER = turn("user", "One?"), turn("assistant", "First."), turn("assistant", "Other.")
AGAIN, LAST = turn("user", "Two?"), turn("assistant", "Second.")
RESULT = turn("tool", "Sunny", name="weather", tool_call_id="abcdefghi")
TOOLS = [schema("weather", "city"), schema("add", "left", "right")]
WITH_TOOLS = ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "glm4moe", "gptoss", "mistral_large_4"]


@pytest.fixture
def load(tmp_path):
    def read(*records, name="rows.jsonl", needs="with_responses", reward="none", **options):
        path, keys = tmp_path / name, list(dict.fromkeys(key for record in records for key in record))
        if name.endswith(".parquet"):
            columns = {key: [record.get(key) for record in records] for key in keys}
            pyarrow.parquet.write_table(pyarrow.table(columns), path)
        elif name.endswith(".csv"):
            with path.open("w", newline="") as file:
                cells = [[record.get(key, "") for key in keys] for record in records]
                csv.writer(file).writerows(
                    [keys, *([one if isinstance(one, str) else json.dumps(one) for one in row] for row in cells)]
                )
        else:
            path.write_text("\n".join(map(json.dumps, records)))
        return PromptFile(DataConfig(path=path, **options), reward=reward, **({needs: True} if needs else {}))

    return read


def written(tokenizer, messages, asking=False, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=asking, tokenize=False, **variables)


def prompts(data, tokenizer):
    return [tokenizer.decode(data.encode(row.prompt, tokenizer)) for row in data.rows]


def texts(samples, tokenizer):
    """Each sample's whole text, and the part that is trained."""
    return [
        (tokenizer.decode([*one.prompt, *one.response]), tokenizer.decode(one.response[one.trained])) for one in samples
    ]


def shown(data, tokenizer, at=0):
    return texts(data.demonstration(data.rows[at], tokenizer), tokenizer)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
@pytest.mark.parametrize("template", WITH_TOOLS)
def test_the_template_gets_the_rows_tools_and_nothing_that_the_format_added(load, template, name):
    first = [ASK, calling("weather", {"city": "Oslo"}), RESULT]
    second = [ASK, calling("add", {"left": "1", "right": "2"}), RESULT]
    records = [
        {"prompt": first, "tools": TOOLS},
        {"prompt": second, "tools": TOOLS[1:]},
        {"prompt": [ASK], "tools": []},
    ]
    tokenizer = byte_tokenizer(template)
    wanted = [written(tokenizer, record["prompt"], True, tools=record["tools"] or None) for record in records]
    assert prompts(load(*records, name=name, needs=None), tokenizer) == wanted


def test_a_null_that_json_spells_out_reaches_the_template(load):
    messages, tokenizer = [ASK, calling("weather", {"city": None}), RESULT], byte_tokenizer("qwen2_5")
    for name, prompt in (("rows.jsonl", messages), ("rows.parquet", json.dumps(messages))):
        assert prompts(load({"prompt": prompt}, name=name, needs=None), tokenizer) == [
            written(tokenizer, messages, True)
        ]


def test_a_null_in_a_json_feature_of_datasets_reaches_the_template(tmp_path):
    tools = [schema("weather", "city")]
    tools[0]["function"]["parameters"]["properties"]["city"]["default"] = None
    features = datasets.Features({"prompt": datasets.Value("string"), "tools": datasets.List(datasets.Json())})
    datasets.Dataset.from_list([{"prompt": "One?", "tools": tools}], features).to_parquet(path := tmp_path / "rows")
    tokenizer = byte_tokenizer("qwen2_5")
    assert prompts(PromptFile(DataConfig(path=path)), tokenizer) == [written(tokenizer, [ASK], True, tools=tools)]


def test_labels_cannot_break_a_run_that_reads_none(load):
    records = [{"prompt": "One?", "response": "First.", "answer": label, "ground_truth": 1} for label in ("x", None)]
    assert [row.label for row in load(*records, reward=None).rows] == [None, None]


def test_tools_may_be_text_and_their_names_alone_are_no_schemas(load):
    tokenizer = byte_tokenizer("qwen2_5")
    forms = [json.dumps(TOOLS), repr(TOOLS), list(map(json.dumps, TOOLS)), ["weather"], "weather", "[]", ""]
    data = load(*({"prompt": "One?", "tools": form} for form in forms), needs=None)
    bare = written(tokenizer, [ASK], True)
    assert prompts(data, tokenizer) == [written(tokenizer, [ASK], True, tools=TOOLS)] * 3 + [bare] * 4
    assert prompts(load({"prompt": "One?", "tools": TOOLS}, needs=None, tools_key=None), tokenizer) == [bare]
    with pytest.raises(InputError, match=r"leaves out the row's tools.*data\.tools_key=null"):
        prompts(data, byte_tokenizer("llama3"))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_a_rows_template_variables_take_precedence_over_the_runs(load, name):
    own = [{"enable_thinking": True}, {"unread": 1}, None]
    records = [{"prompt": "One?"} | ({"chat_template_kwargs": one} if one else {}) for one in own]
    data = load(*records, name=name, needs=None, chat_template_kwargs={"enable_thinking": False})
    tokenizer = byte_tokenizer("qwen3")
    wanted = [written(tokenizer, [ASK], True, enable_thinking=thinks) for thinks in (True, False, False)]
    assert prompts(data, tokenizer) == wanted
    assert wanted[0] != wanted[1]


@pytest.mark.parametrize("role", ["system", "user", "tool"])
@pytest.mark.parametrize(("template", "reads_parts"), [("qwen3", False), ("qwen2_5", False), ("gemma4", True)])
def test_text_parts_are_their_text(load, template, reads_parts, role):
    def conversation(content):
        messages = [turn("system", "Be brief."), ASK, calling("weather", {"city": "Oslo"}), RESULT]
        return [one | {"content": content} if one["role"] == role else one for one in messages]

    parts, tokenizer = [{"type": "text", "text": text} for text in ("Some ", "words")], byte_tokenizer(template)
    [found] = prompts(load({"prompt": conversation(parts)}, needs=None), tokenizer)
    assert "Some" in found
    assert "'text'" not in found
    if role == "user" or not reads_parts:
        assert found == written(tokenizer, conversation(parts if reads_parts else "Some words"), True)


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_a_call_is_the_same_in_openais_form(load, template):
    tokenizer, arguments = byte_tokenizer(template), {"city": "Tromsø"}
    openai = calling("weather", json.dumps(arguments, ensure_ascii=False), content=None)
    as_text = openai | {"tool_calls": json.dumps(openai["tool_calls"])}
    data = load(*({"messages": [ASK, one], "tools": TOOLS} for one in (openai, as_text)))
    [(whole, trained)] = shown(data, tokenizer)
    assert shown(data, tokenizer, 1) == [(whole, trained)]
    assert written(tokenizer, [ASK, calling("weather", arguments)], tools=TOOLS).startswith(whole.removesuffix("</s>"))
    assert "Tromsø" in trained


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking", "part"])
@pytest.mark.parametrize(("template", "read"), [("qwen3", "reasoning_content"), ("gptoss", "thinking")])
def test_reasoning_is_trained_under_any_name(load, template, read, field):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "First."}]
    reply, tokenizer = turn("assistant", parts) if field == "part" else REPLY | {field: "Hm."}, byte_tokenizer(template)
    [(whole, trained)] = shown(load({"messages": [ASK, reply]}), tokenizer)
    assert whole == written(tokenizer, [ASK, REPLY | {read: "Hm."}]).rstrip()
    assert whole == written(tokenizer, [ASK], True) + trained


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "qwen3_coder", "mistral_large_4"])
def test_every_assistant_turn_is_trained_as_in_transformers_mask(load, template):
    messages = [ASK, calling("weather", {"city": "Oslo"}), RESULT, REPLY, AGAIN, LAST]
    tokenizer, marked = byte_tokenizer(template), byte_tokenizer(template + "_training")
    options = {"tools": TOOLS, "return_assistant_tokens_mask": True}
    encoded = marked.apply_chat_template(messages, **options)
    masked = marked.decode(
        [one for one, kept in zip(*map(encoded.get, ("input_ids", "assistant_masks")), strict=True) if kept]
    )
    [(whole, trained)] = shown(load({"messages": [*messages, AGAIN], "tools": TOOLS}, train_on="all_turns"), tokenizer)
    assert whole == written(tokenizer, messages, tools=TOOLS).rstrip()
    assert trained == masked.replace(END + "\n", END)
    [(_, last)] = shown(load({"messages": messages, "tools": TOOLS}), tokenizer)
    assert last.startswith("Second.")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "gptoss"])
def test_a_turn_whose_reasoning_the_template_later_drops_is_a_sample_of_its_own(load, template):
    name = "thinking" if template == "gptoss" else "reasoning_content"
    messages, tokenizer = [ASK, REPLY | {name: "Hm."}, AGAIN, LAST | {name: "Ah."}], byte_tokenizer(template)
    found = shown(load({"messages": messages}, train_on="all_turns"), tokenizer)
    assert [whole for whole, _ in found] == [written(tokenizer, messages[:end]).rstrip() for end in (2, 4)]
    assert [("Hm." in trained, "Ah." in trained) for _, trained in found] == [(True, False), (False, True)]


def test_a_completion_of_several_turns_is_trained_whole_without_the_tools_output(load):
    completion, tokenizer = [calling("weather", {"city": "Oslo"}), RESULT, REPLY], byte_tokenizer("qwen2_5")
    [(whole, trained)] = shown(load({"prompt": [ASK, OTHER, AGAIN], "completion": completion}), tokenizer)
    assert whole == written(tokenizer, [ASK, OTHER, AGAIN, *completion]).rstrip()
    assert [word in trained for word in ("Other", "Oslo", "Sunny", "First")] == [False, True, False, True]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"step_loss_mask": "0"}, {"train": "false"}])
def test_a_turn_that_is_marked_as_context_is_not_imitated(load, mark):
    records = [{"messages": [ASK, REPLY | mark, AGAIN, LAST]}, {"messages": [ASK, REPLY | mark]}]
    data = load(*records, train_on="all_turns")
    assert [trained for _, trained in shown(data, byte_tokenizer("qwen2_5"))] == ["Second." + END]
    assert data.dropped == {"the response has a weight of 0": 1}


@pytest.mark.parametrize("template", ["deepseek_r1_distill", "qwen3_thinking_2507"])
def test_a_thinking_block_that_the_prompt_opens_keeps_its_white_space(load, template):
    tokenizer, thought = byte_tokenizer(template), "Hmm.\n</think>\n\nFirst."
    data = load({"messages": [ASK, turn("assistant", f"<think>\n{thought}")]})
    [(whole, trained)] = shown(data, tokenizer)
    assert (whole, trained[: len(thought)]) == (written(tokenizer, [ASK], asking=True) + trained, thought)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
@pytest.mark.parametrize(
    ("key", "good", "bad"), [("label", 1, 0), ("label", "True", "False"), ("kto_tag", True, False)]
)
def test_a_vote_counts_in_any_spelling(load, name, key, good, bad):
    records = [{"prompt": "One?", "completion": text, key: vote} for text, vote in (("Yes", good), ("No", bad))]
    assert [row.response for row in load(*records, name=name, reward="auto").rows] == ["Yes"]
    if key == "label":
        assert len(load(*records, name=name, label_key="label").rows) == 2


@pytest.mark.parametrize("template", ["llama3_1", "deepseek_r1_distill", "qwen3", "qwen3_thinking_2507"])
def test_markers_that_the_data_brings_are_not_doubled(load, template):
    generator, tokenizer = random.Random(0), byte_tokenizer(template)
    clean = [ASK, REPLY, AGAIN, turn("assistant", "<think>\nHm.\n</think>\n\nSecond.")]
    [end] = load({"messages": clean}).end_token_ids(tokenizer) - {tokenizer.eos_token_id}
    records = [{"messages": clean}]
    for _ in range(12):
        messages = [dict(one) for one in clean]
        if "<s>" in written(tokenizer, [ASK]):
            messages[0]["content"] = generator.choice(["", "<s>"]) + ASK["content"]
        for one in messages[1::2]:
            ending = generator.choices(["</s>", tokenizer.decode(end), tokenizer.decode(end) + "\n"], k=2)
            one["content"] = generator.choice(["", "<s>"]) + one["content"] + "".join(ending[: generator.randrange(3)])
        records.append({"messages": messages})
    data = load(*records)
    [(whole, trained)] = wanted = shown(data, tokenizer)
    assert [shown(data, tokenizer, at) for at in range(len(records))] == [wanted] * len(records)
    assert [whole.count(mark) for mark in ("<think>", "</think>", "Hm.")] == [1, 1, 1]
    assert trained.endswith("Second." + tokenizer.decode(end))


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(("system", "start"), [(None, "<s>"), ("Be brief.", "<s>Be brief.\n")])
def test_plain_text_has_one_of_each_marker(load, frame, system, start):
    records = [
        {"prompt": bos + "One?<think>", "response": think + "Hm.</think>First." + eos}
        for bos in ("", "<s>")
        for think in ("", "<think>")
        for eos in ("", "</s>")
    ]
    data, tokenizer = load(*records, chat_template=False, system_prompt=system), byte_tokenizer("llama3", frame=frame)
    assert set(prompts(data, tokenizer)) == {start + "One?<think>"}
    trained = "Hm.</think>First.</s>"
    assert {one for at in range(8) for one in shown(data, tokenizer, at)} == {
        (start + "One?<think>" + trained, trained)
    }


@pytest.mark.parametrize("template", ["llama3_1", "qwen2_5", "deepseek_r1_distill"])
def test_a_prompt_that_has_been_through_the_template_does_not_go_through_it_again(load, template):
    tokenizer, response = byte_tokenizer(template), "<think>\nHm.\n</think>\n\nFirst."
    data = load(*({"prompt": text, "response": response} for text in (written(tokenizer, [ASK], True), "One?")))
    assert prompts(data, tokenizer) == [written(tokenizer, [ASK], True)] * 2
    assert shown(data, tokenizer, 0) == shown(data, tokenizer, 1)


SYSTEM = turn("system", "Be brief.")
SHARED = [
    {"from": who, "value": one["content"]}
    for who, one in zip(["human", "gpt"] * 2, [ASK, REPLY, AGAIN, LAST], strict=True)
]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"conversations": [{"from": "system", "value": "Be brief."}, *SHARED]}, [SYSTEM, ASK, REPLY, AGAIN, LAST]),
        ({"conversations": SHARED[:2], "system": "Be brief.", "id": 7}, [SYSTEM, ASK, REPLY]),
        ({"conversation": [turn("human", "One?"), turn("gpt", "First.")]}, [ASK, REPLY]),
        (
            {
                "conversations": [
                    SHARED[0],
                    {"from": "function_call", "value": json.dumps(CALL)},
                    {"from": "observation", "value": "Sunny"},
                    SHARED[1],
                ]
            },
            [ASK, calling(**CALL), RESULT, REPLY],
        ),
        ({"instruction": "Add.", "input": "1 2", "output": "First."}, [turn("user", "Add.\n1 2"), REPLY]),
        ({"instruction": "One?", "input": "", "output": "First.", "text": "unused"}, [ASK, REPLY]),
        ({"instruction": "Add.", "context": "1 2", "response": "First."}, [turn("user", "Add.\n1 2"), REPLY]),
        ({"instruction": "Two?", "output": "Second.", "history": [["One?", "First."]]}, [ASK, REPLY, AGAIN, LAST]),
        ({"prompt": "One?", "chosen": [ASK, REPLY, AGAIN, LAST], "rejected": [ASK, OTHER]}, [ASK, REPLY, AGAIN, LAST]),
        ({"prompt": "One?", "response": '[{"role": "admin", "content": 1}]'}, None),
    ],
)
def test_other_layouts_are_the_same_conversation(load, name, record, messages):
    tokenizer, messages = byte_tokenizer("qwen2_5"), messages or [ASK, turn("assistant", record["response"])]
    assert shown(load(record, name=name), tokenizer) == [
        (written(tokenizer, messages).rstrip(), messages[-1]["content"] + END)
    ]


def test_a_sequence_that_datasets_stores_as_lists_is_a_conversation(load):
    record = {"conversations": {"from": ["human", "gpt"], "value": ["One?", "First."]}}
    [row] = load(record, name="rows.parquet").rows
    assert (row.prompt, row.response) == ([ASK], "First.")


def test_naming_the_instruction_does_not_lose_its_input(load):
    records = [{"instruction": "Add.", "input": text} for text in ["", None, float("nan")] * 400 + ["1 2"]]
    rows = load(*records, needs=None, prompt_key="instruction").rows
    assert [row.prompt for row in rows[-4:]] == ["Add."] * 3 + ["Add.\n1 2"]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": [ASK, turn("assistant", ""), AGAIN, LAST]}, "has an empty message"),
        ({"messages": [ASK, {"role": "assistant", "tool_calls": []}, AGAIN, LAST]}, "has an empty message"),
        ({"messages": [{"role": "system"}, ASK, REPLY]}, "has an empty message"),
        ({"messages": [turn("user", [{"type": "text", "text": ""}] * 2), REPLY]}, "has an empty message"),
        ({"messages": [turn("user", [{"text": "See"}, {"image": "a.png"}]), REPLY]}, "content is not text"),
        ({"messages": [ASK, turn("assistant", ["First.", "Other."])]}, "content is not text"),
        ({"messages": [{"from": "narrator", "value": "Once"}, *SHARED]}, "unknown speaker"),
        ({"messages": [ASK, REPLY, AGAIN]}, "must end in the assistant's answer"),
        ({"messages": [ASK, REPLY], "tools": json.dumps(TOOLS)[:-9]}, "tools as text that cannot be parsed"),
        ({"messages": [ASK, REPLY], "chat_template_kwargs": {"tokenize": True}}, "template variables"),
        ({"messages": [ASK, REPLY], "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not choose"),
    ],
)
def test_a_conversation_that_cannot_be_written_whole_is_a_bad_row(load, record, reason):
    with pytest.raises(InputError, match=f"line 2.*{reason}"):
        load({"messages": [ASK, REPLY]}, record)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASK], "chosen": [REPLY], "rejected": [OTHER]},
        {"chosen": [ASK, OTHER, AGAIN, LAST], "rejected": [ASK, OTHER, AGAIN, REPLY]},
        {"prompt": "One?", "chosen": [ASK, REPLY], "rejected": [ASK, OTHER], "messages": [ASK, REPLY]},
        {"chosen": [ASK, calling(**CALL), RESULT, REPLY], "rejected": [ASK, OTHER], "tools": TOOLS},
    ],
)
def test_a_pair_is_the_one_that_trl_makes(load, name, record):
    tokenizer, data = byte_tokenizer("qwen2_5"), load(record, name=name, needs="with_pairs")
    example = trl.maybe_extract_prompt({key: record[key] for key in ("prompt", "chosen", "rejected") if key in record})
    wanted = trl.apply_chat_template(example, tokenizer, tools=record.get("tools"))
    samples = data.pair(data.rows[0], tokenizer)
    found = [(tokenizer.decode(one.prompt), tokenizer.decode(one.response), one.extra["chosen"]) for one in samples]
    assert found == [(wanted["prompt"], wanted[key].rstrip(), key == "chosen") for key in ("chosen", "rejected")]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "The sky is", "chosen": " blue.", "rejected": " black."}, {"chat_template": False}),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, {}),
    ],
)
def test_a_pair_of_plain_texts_gets_no_template(load, record, options):
    tokenizer, data = byte_tokenizer("qwen2_5"), load(record, needs="with_pairs", **options)
    wanted = [(f"<s>The sky is {word}.</s>", f" {word}.</s>") for word in ("blue", "black")]
    assert texts(data.pair(data.rows[0], tokenizer), tokenizer) == wanted


def test_sharegpts_pair_is_read_and_two_prompts_are_no_pair(load):
    record = {"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": SHARED[3]}
    assert load(record, needs="with_pairs").rows[0].pair == (([ASK], [REPLY]), ([ASK], [LAST]))
    with pytest.raises(InputError, match="line 1: the chosen and the rejected response answer different prompts"):
        load({"chosen": [ASK, REPLY], "rejected": [AGAIN, REPLY]}, needs="with_pairs")


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"prompt": [SYSTEM, ASK], "completion": [AGAIN, LAST]}, [SYSTEM, ASK, AGAIN, LAST]),
        ({"prompt": [SYSTEM, ASK], "completion": [ASK, REPLY]}, [SYSTEM, ASK, REPLY]),
        (
            {"prompt": "One?", "response": json.dumps([AGAIN, LAST])},
            [ASK, turn("assistant", json.dumps([AGAIN, LAST]))],
        ),
        ({"prompt": "One?", "response": json.dumps(REPLY)}, [ASK, REPLY]),
        (
            {"prompt": json.dumps({"messages": [ASK]}), "response": "First."},
            [turn("user", json.dumps({"messages": [ASK]})), REPLY],
        ),
        ({"messages": f"[{ASK} {REPLY}]"}, [ASK, REPLY]),
    ],
)
def test_neither_the_prompt_nor_the_response_is_lost_where_both_may_be_messages(load, record, messages):
    tokenizer = byte_tokenizer("qwen2_5")
    assert shown(load(record), tokenizer) == [(written(tokenizer, messages).rstrip(), messages[-1]["content"] + END)]


def test_text_that_the_template_wrote_may_end_anywhere(load):
    tokenizer, question = byte_tokenizer("qwen3"), f"<|im_start|>user\nOne?{END}\n"
    opened, thought = question + "<|im_start|>assistant\n", REPLY | {"reasoning_content": "Hm."}
    data = load(
        {"prompt": opened, "response": [thought]},
        {"prompt": question, "response": f"<|im_start|>assistant\n<think>\nHm.\n</think>\n\nFirst.{END}\n"},
        {"prompt": opened + "<think>\nH", "response": "m.\n</think>\n\nFirst."},
    )
    assert {shown(data, tokenizer, at)[0][0] for at in range(3)} == {written(tokenizer, [ASK, thought]).rstrip()}


def test_nulls_that_went_from_arrow_into_json_do_not_reach_the_template(tmp_path):
    conversations = [[ASK, calling("add", {key: "1"})] for key in ("left", "right")]
    table = pyarrow.Table.from_pylist([{"messages": messages} for messages in conversations])
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    data, tokenizer = PromptFile(DataConfig(path=path), with_responses=True), byte_tokenizer("qwen2_5")
    assert shown(data, tokenizer)[0][0] == written(tokenizer, conversations[0]).rstrip()


@pytest.mark.parametrize(
    ("responses", "labels", "kept"),
    [
        (["Yes", "No"], [1, 0], ["Yes"]),
        (["It is 1.", "It is 0."], [1, 0], ["It is 1.", "It is 0."]),
        (["a", "b", "c"], ["True", "False", "Uncertain"], ["a", "b", "c"]),
    ],
)
def test_a_label_is_a_vote_unless_it_looks_like_the_answer(load, responses, labels, kept):
    records = [
        {"messages": [ASK, turn("assistant", text)], "label": label}
        for text, label in zip(responses, labels, strict=True)
    ]
    assert [row.response for row in load(*records).rows] == kept


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [("Human: 天空?\nAssistant:是", "蓝色", "绿色"), ("Q: One?\n", "<a>", "<b>"), ("Himmel", " grün", " grüßt")],
)
def test_an_implied_prompt_ends_at_the_last_whole_word(load, prompt, chosen, rejected):
    assert load({"chosen": prompt + chosen, "rejected": prompt + rejected}, needs="with_pairs").rows[0].prompt == prompt


def test_a_rejected_response_counts_in_its_pair_whatever_its_weight(load):
    data = load({"prompt": [ASK], "chosen": [REPLY], "rejected": [OTHER | {"weight": 0}]}, needs="with_pairs")
    tokenizer = byte_tokenizer("qwen2_5")
    assert [trained for _, trained in texts(data.pair(data.rows[0], tokenizer), tokenizer)] == [
        "First." + END,
        "Other." + END,
    ]


def test_each_of_several_files_has_its_own_columns(tmp_path):
    files = {
        "a.jsonl": '{"question": "One?", "answer": 1}',
        "b.csv": "problem,label\nTwo?,2",
        "c.jsonl": '{"prompt": "a"}',
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    data = PromptFile(DataConfig(path=[tmp_path / "a.jsonl", tmp_path / "b.csv"]))
    assert [(row.prompt, row.label, row.where[-13:]) for row in data.rows[::-1]] == [
        ("Two?", "2", "b.csv, line 2"),
        ("One?", 1, "jsonl, line 1"),
    ]
    with pytest.raises(InputError, match=r"b\.csv has labels and .*c\.jsonl has none"):
        PromptFile(DataConfig(path=[tmp_path / name for name in files]))
