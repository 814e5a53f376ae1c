"""Prompt files in the formats and layouts that people have, and the order of their rows."""

import json
import random
import sys
from itertools import islice

import pyarrow.parquet
import pytest

from megatron_rl import InputError
from megatron_rl.trainer.data import DataConfig, PromptFile
from tests.support.runs import save_tokenizer

TABLE = 'question,answer\n"Add 1, 2; say ""done""\nplease",3\nCafé?,0\n'
WANTED = [('Add 1, 2; say "done"\nplease', "3"), ("Café?", "0")]
ASK, REPLY = [{"role": "user", "content": "say 3"}], [{"role": "assistant", "content": "3"}]
NUMBERED = [{"prompt": f"say {n}", "answer": n} for n in range(7)]


@pytest.fixture
def load(tmp_path):
    def read(content, name="rows.jsonl", reward="none", with_responses=False, **options):
        if isinstance(content, list) and name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), tmp_path / name, row_group_size=2)
        else:
            content = "\n".join(map(json.dumps, content)) if isinstance(content, list) else content
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return PromptFile(DataConfig(path=tmp_path / name, **options), reward=reward, with_responses=with_responses)

    return read


def pairs(data):
    return [(row.prompt, row.label) for row in data.rows]


def labels(draws, count):
    return [row.label for row in islice(draws, count)]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TABLE, id="plain"),
        pytest.param(TABLE.replace("\n", "\r\n").encode("utf-8-sig"), id="bom-crlf"),
        pytest.param('question\tanswer\n"Add 1, 2; say ""done""\nplease"\t3\nCafé?\t0'.encode("utf-16"), id="tabs"),
        pytest.param('sep=;\nquestion;answer\n"Add 1, 2; say ""done""\nplease";3\nCafé?;0', id="semicolons"),
        pytest.param("\n" + TABLE.replace("3\n", "3\n\n,\n"), id="blank-rows"),
        pytest.param(TABLE.replace("question,answer", " Question , ANSWER"), id="letter-case"),
        pytest.param("Sums, term 2; 2026\n\n" + TABLE, id="title"),
        pytest.param("Problem,\n" + TABLE, id="title-like-a-column"),
        pytest.param(TABLE.replace("Café", "question,answer\nCafé"), id="repeated-header"),
    ],
)
def test_tables_read_alike(load, content):
    assert pairs(load(content, "rows.CSV")) == WANTED


@pytest.mark.parametrize("cell", [json.dumps(ASK).replace('"', '""'), repr(ASK)], ids=["json", "pandas"])
def test_a_cell_may_hold_messages(load, cell):
    assert pairs(load(f',prompt,reward_model.ground_truth\n0,"{cell}",3', "rows.csv")) == [(ASK, "3")]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(
    ("record", "reward", "keys", "wanted"),
    [
        pytest.param(
            {"prompt": ASK, "reward_model": {"ground_truth": "3"}, "extra_info": {"question": "x", "answer": "y"}},
            "auto",
            ("prompt", "reward_model.ground_truth"),
            (ASK, "3"),
            id="verl",
        ),
        pytest.param({"messages": ASK, "label": 0}, "auto", ("messages", "label"), (ASK, 0), id="slime"),
        pytest.param({"input": "a", "label": "1"}, "auto", ("input", "label"), ("a", "1"), id="slime-input"),
        pytest.param({"prompt": ASK, "solution": "x"}, "math", ("prompt", "solution"), (ASK, "x"), id="trl"),
        pytest.param({"prompt": ASK, "solution": "x"}, "auto", ("prompt", None), (ASK, None), id="trl-no-reward"),
        pytest.param(
            {"prompt": "a", "completion": "b", "label": True}, "auto", ("prompt", None), ("a", None), id="trl-vote"
        ),
        pytest.param({"messages": ASK + REPLY}, "auto", ("messages", None), (ASK, None), id="trl-conversation"),
        pytest.param(
            {"Problem": "a", "Solution": "b", "Answer": "025"}, "math", ("problem", "answer"), ("a", "025"), id="aime"
        ),
    ],
)
def test_other_trainers_columns_need_no_conversion(load, name, record, reward, keys, wanted):
    data = load([record], name, reward)
    assert ((data.prompt_key, data.label_key), pairs(data), data.rows[0].columns) == (keys, [wanted], record)
    assert f"prompts in {keys[0]!r}" in str(data)


def test_columns_can_be_named(load):
    record = {"prompt": "a", "answer": 1, "info": {"Text": "b", "gold": 2}}
    assert pairs(load([record], "rows.parquet", prompt_key="info.text", label_key="info.gold")) == [("b", 2)]


def test_a_conversations_last_turn_is_its_response(load):
    [row] = load([{"messages": ASK + REPLY}], with_responses=True).rows
    assert (row.prompt, row.response) == (ASK, "3")


def test_parquets_null_keys_do_not_reach_the_template(load, tmp_path):
    data = load([{"prompt": [{**ASK[0], "name": "user"}]}, {"prompt": ASK}], "rows.parquet")
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.chat_template = "{{ 1 if messages[0].name is defined else 0 }}"
    assert [tokenizer.decode(data.encode(row.prompt, tokenizer)) for row in data.rows] == ["1", "0"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("rows.csv", "Title\n" + TABLE + "a, b,4", {}, "rows.csv, line 6 has more cells than the header"),
        ("rows.csv", TABLE + "a,", {}, "line 5: 'answer' is missing"),
        ("rows.csv", TABLE + '"a,4\nb,5', {}, "line 5 has a quote that is not closed"),
        ("rows.csv", TABLE.encode("cp1252"), {}, "line 4 is not UTF-8"),
        ("rows.csv", "question;answer\na;1,250", {}, "line 2: 'answer' has a comma that may be a decimal mark"),
        ("rows.csv", "question,answer,Answer\na,1,2", {}, "two columns named 'answer'"),
        ("rows.csv", "a,1\nb,2", {}, "starts with 'a,1', and has no header"),
        ("rows.json", '[\n{"prompt": "a"},\n]', {}, r"line \d is not JSON"),
        ("rows.json", '[{"prompt": "a"}, 4]', {}, "item 2 is not a JSON object"),
        ("rows.jsonl", NUMBERED * 200 + [{"prompt": "a"}], {}, "line 1401: 'answer' is missing"),
        ("rows.jsonl", [*NUMBERED, {"prompt": "a", "answer": "x"}], {"reward": "auto"}, "line 8: .* needs a number"),
        ("rows.jsonl", [{"prompt": "a"}], {"reward": "math"}, r"columns \['prompt'\]. Set data.label_key"),
        ("rows.jsonl", [{"prompt": ASK + REPLY}], {}, "ends in an assistant turn"),
        ("rows.jsonl", [{"instruction": "a", "input": "b"}], {}, "Set data.prompt_key to the one"),
        ("rows.jsonl", NUMBERED, {"label_key": "gold"}, "data.label_key='gold' is missing"),
        ("rows.jsonl", NUMBERED, {"split": "test"}, "has no splits"),
        ("rows.jsonl", [{"prompt": " "}], {"drop_bad_rows": True}, "(?s)No row can be used.*'prompt' is empty"),
        ("rows.parquet", [*NUMBERED, {"prompt": None}], {}, "rows.parquet, row 8: 'prompt' is missing"),
        ("rows.parquet", b"PAR1 cut short", {}, "not a whole parquet file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(load, name, content, options, message):
    with pytest.raises(InputError, match=message):
        load(content, name, **options)


def test_dropped_and_repeated_rows_are_counted(load):
    good = json.dumps(NUMBERED[0])
    data = load("\n".join(["{broken", good, '{"prompt": "a"}', good, '{"prompt": "b"}']), drop_bad_rows=True)
    assert [row.where[-6:] for row in data.rows] == ["line 2", "line 4"]
    assert data.dropped == {"is not JSON": 1, "'answer' is missing": 2}
    assert all(part in str(data) for part in ("Kept 1 that repeat", "Dropped 2: 'answer' is missing", "line 3)"))
    assert load(NUMBERED).shared_prompts(load([{"messages": ASK}, {"messages": "new"}], "held-out.jsonl")) == 1


def test_each_pass_is_the_seeds_next_shuffle_and_resumes_at_any_position(load):
    data, generator = load(NUMBERED), random.Random(5)
    order = [label for _ in range(6) for label in generator.sample(range(7), 7)]
    for position in (0, 3, 7, 30):
        draws = data.draws(5, position)
        assert labels(draws, 12) == order[position : position + 12]
        assert draws.position == position + 12


def test_overlong_prompts_are_passed_over_when_drawn(load, tmp_path):
    rows, tokenizer = [*NUMBERED, {"prompt": "say 1 2", "answer": 99}], save_tokenizer(tmp_path)
    data = load(rows, max_prompt_tokens=5)
    draws = data.draws(0, tokenizer=tokenizer)
    assert data.dropped == {}
    assert sorted(labels(draws, 21)) == sorted([*range(7)] * 3)
    assert data.dropped == {"the prompt is over 5 tokens": 1}
    assert labels(data.draws(0, draws.position, tokenizer=tokenizer), 9) == labels(draws, 9)
    with pytest.raises(InputError, match=r"Every prompt .* is over"):
        next(load(rows, max_prompt_tokens=4).draws(0, tokenizer=tokenizer))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_the_fingerprint_follows_the_contents_and_not_the_path(load, suffix):
    first = load(NUMBERED, "a" + suffix).fingerprint
    assert load(NUMBERED, "b" + suffix).fingerprint == first
    assert load(NUMBERED[::-1], "a" + suffix).fingerprint != first
    assert load(NUMBERED, "a" + suffix, label_key="prompt").fingerprint != first


def test_a_hub_name_needs_its_package_and_a_missing_file_is_no_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"hub name.*needs the package datasets.*megatron-rl\[hub\]"):
        PromptFile(DataConfig(path="someone/sums"))
    with pytest.raises(InputError, match="cannot be read: No such file"):
        PromptFile(DataConfig(path="someone/sums.parquet"))


def test_a_data_set_folder_is_read_by_subset_and_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "sums").mkdir()
    (folder / "README.md").write_text(
        "---\nconfigs:\n- {config_name: hard, data_files: b.jsonl}\n"
        "- {config_name: main, data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]}\n---\n"
    )
    for name, row in zip("ab", NUMBERED, strict=False):
        (folder / f"{name}.jsonl").write_text(json.dumps(row))
    datasets.Dataset.from_list(NUMBERED[:1]).save_to_disk(tmp_path / "saved")

    train, test = (PromptFile(DataConfig(path=folder, subset="main", split=split)) for split in (None, "test"))
    assert (pairs(train), pairs(test)) == ([("say 0", 0)], [("say 1", 1)])
    assert test.fingerprint != train.fingerprint == PromptFile(DataConfig(path=folder, subset="main")).fingerprint
    assert pairs(PromptFile(DataConfig(path=tmp_path / "saved"))) == pairs(train)
    with pytest.raises(InputError, match=r"Set data\.subset"):
        PromptFile(DataConfig(path=folder))
    with pytest.raises(InputError, match="Did you mean 'test'"):
        PromptFile(DataConfig(path=folder, subset="main", split="tests"))
