"""Prompt files in the formats and layouts that people have, and the order of their rows."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import random
import sys
import tracemalloc
import zipfile
from itertools import islice, product

import numpy as np
import pyarrow.parquet
import pytest

from megatron_rl import InputError
from megatron_rl.packing.pack import build_pack
from megatron_rl.trainer.data import DataConfig, PromptFile
from megatron_rl.trainer.rewards import Attempt, last_number, math
from tests.support.runs import save_tokenizer

TABLE = 'question,answer\n"Add 1, 2; say ""done""\nplease",3\nCafé?,0\n'
WANTED = [('Add 1, 2; say "done"\nplease', "3"), ("Café?", "0")]
ASK, REPLY = [{"role": "user", "content": "say 3"}], [{"role": "assistant", "content": "3"}]
NUMBERED = [{"prompt": f"say {n}", "answer": n} for n in range(7)]


@pytest.fixture
def load(tmp_path):
    def read(content, name="rows.jsonl", reward="none", with_responses=False, **options):
        if isinstance(content, pyarrow.Table):
            pyarrow.parquet.write_table(content, tmp_path / name, row_group_size=2)
        elif isinstance(content, list) and name.endswith(".parquet"):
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
        ("rows.csv", "question;answer\na;1 250,5", {}, "line 2: 'answer' has a comma that may be a decimal mark"),
        ("rows.csv", "question,answer,Answer\na,1,2", {}, "two columns named 'answer'"),
        ("rows.csv", "a,1\nb,2", {}, "starts with 'a,1', and has no header"),
        ("rows.json", '[\n{"prompt": "a"},\n]', {}, r"line \d is not JSON"),
        ("rows.json", '[{"prompt": "a"}, 4]', {}, "item 2 is not a JSON object"),
        ("rows.jsonl", NUMBERED * 200 + [{"prompt": "a"}], {}, "line 1401: 'answer' is missing"),
        ("rows.jsonl", [*NUMBERED, {"prompt": "a", "answer": "x"}], {"reward": "last_number"}, "8: .* a number"),
        ("rows.jsonl", [{"prompt": "a"}], {"reward": "math"}, r"columns \['prompt'\]. Set data.label_key"),
        ("rows.jsonl", [{"prompt": ASK + REPLY}], {}, "ends in an assistant turn"),
        ("rows.jsonl", [{"question": "a", "problem": "b"}], {}, "Set data.prompt_key to the one"),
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


def test_a_held_out_prompt_is_known_as_text_or_as_one_user_message(load):
    halves = [{"role": "user", "content": "say "}, {"role": "user", "content": "3"}]
    held_out = load([{"messages": prompt} for prompt in (ASK, "say 4", "new", halves)], "held-out.jsonl")
    assert list(map(load(NUMBERED).has_prompt, held_out.rows)) == [True, True, False, False]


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


@pytest.mark.parametrize(
    ("splits", "wanted"),
    [("train validation test", "test"), ("train validation", "validation"), ("train", "train"), ("train dev", None)],
)
def test_held_out_rows_do_not_default_to_the_training_split(tmp_path, splits, wanted):
    datasets = pytest.importorskip("datasets")
    parts = {name: datasets.Dataset.from_list([{"prompt": name}]) for name in splits.split()}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    if wanted is None:
        with pytest.raises(InputError, match=r"no split 'test' or 'validation'. Set eval\.data\.split"):
            PromptFile(DataConfig(path=tmp_path), held_out=True)
    else:
        assert PromptFile(DataConfig(path=tmp_path), held_out=True).rows[0].prompt == wanted


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_a_compressed_file_is_read(load, suffix, module):
    packed = module.compress(TABLE.encode())
    assert pairs(load(packed, "rows.csv" + suffix)) == WANTED
    assert pairs(load(module.compress(json.dumps(NUMBERED[0]).encode()), "rows")) == [("say 0", 0)]
    with pytest.raises(InputError, match="cannot be read: Compressed file ended"):
        load(packed[:-9], "rows.csv" + suffix)


def test_an_archive_is_refused_as_what_it_is(load):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("rows.csv", TABLE)
    with pytest.raises(InputError, match="is a zip archive"):
        load(packed.getvalue())


@pytest.mark.parametrize("chunk", [5, 7, 64])
def test_rows_are_the_same_wherever_a_file_is_cut_into_chunks(load, monkeypatch, chunk):
    generator = random.Random(0)
    texts = ["a" + "".join(generator.choices('\\"[]{},\n\té😀', k=12)) + "z" for _ in range(40)]
    records = [{"prompt": text, "answer": text[::-1], "more": [{"in": [text]}, {}]} for text in texts]
    joined = "".join("\ufeff" + json.dumps(record, ensure_ascii=False) + "\r\n" for record in records)
    contents = [json.dumps(records), json.dumps(records, indent=1, ensure_ascii=False).encode("utf-16"), joined]
    fingerprints = [load(content).fingerprint for content in contents]
    monkeypatch.setattr("megatron_rl.trainer.data.formats._CHUNK_BYTES", chunk)
    for content, fingerprint in zip(contents, fingerprints, strict=True):
        data = load(content)
        assert ([row.columns for row in data.rows], data.fingerprint) == (records, fingerprint)
    monkeypatch.setattr("megatron_rl.trainer.data.formats._CHUNK_BYTES", chunk + 20)
    assert pairs(load(as_table(["prompt", "answer"], *zip(texts, texts, strict=True)), "rows.csv")) == list(
        zip(texts, texts, strict=True)
    )


def as_table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet", "rows.jsonl"])
def test_messages_that_are_stored_as_text_are_messages_or_refused(load, name):
    def read(text):
        content = as_table(["messages"], [text]) if name.endswith(".csv") else [{"messages": text}]
        return load(content, name, with_responses=text.endswith("]")).rows[0]

    for text in (json.dumps(ASK + REPLY), json.dumps(ASK + REPLY, indent=2), str(np.array(ASK + REPLY))):
        assert (read(text).prompt, read(text).response) == (ASK, "3")
    with pytest.raises(InputError, match="messages as text that cannot be parsed"):
        load(as_table(["messages"], [json.dumps(ASK)[:-4]]), "rows.csv")
    with pytest.raises(InputError, match="half a surrogate pair"):
        load([{"messages": json.dumps(ASK).replace("3", r"\ud83d")}])
    assert read(question := json.dumps(ASK) + " Is this JSON?").prompt == question


@pytest.mark.parametrize(("name", "separator"), [("rows.tsv", "\t"), ("rows.csv", ",")])
def test_a_stray_quote_does_not_merge_rows(load, name, separator):
    with pytest.raises(InputError, match="line 3 has a quote that takes in the rows below it"):
        load('prompt|answer\nsay 0|0\n"say 1|1\nsay 2|2\nsay 3"|3\n'.replace("|", separator), name)
    code = "def f(a, b):\n\treturn a, b"
    assert pairs(load(f'answer{separator}prompt\n1{separator}"{code}"', name)) == [(code, "1")]


GOOD = '{"prompt": "say 1", "answer": 1}'


@pytest.mark.parametrize("layout", ["{}\n{}", "[{}, {}]"], ids=["lines", "list"])
@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (r'"prompt": "a \ud83d", "answer": 1', "half a surrogate pair"),
        ('"prompt": "a \ud83d", "answer": 1', "half a surrogate pair"),
        ('"prompt": "a", "answer": 1, "note": ' + "[" * 20_000 + "]" * 20_000, "nested more than 200 levels"),
        ('"prompt": "a", "answer": ' + "1" * 5000, "more than 4,300 digits"),
        (f'"prompt": "a", "answer": "{"1" * 5000}"', "up to 1,000 digits"),
        ('"prompt": "a", "answer": " "', "'answer' is blank"),
        ('"prompt": "a", "answer": NaN', "'answer' is blank"),
        *[(f'"prompt": "a", "answer": {label}', "math needs") for label in ("[]", '[1, ""]', '"1 ####"', "{}")],
        *[
            (f'"prompt": [{{"role": "system", "content": "a"}}, {turn}], "answer": 1', "has an empty message")
            for turn in (json.dumps({"role": "user", "content": content}) for content in (None, " ", []))
        ],
    ],
    ids=lambda text: ascii(text[-16:]),
)
def test_a_row_that_would_fail_later_is_refused_or_counted_at_the_start(load, layout, row, reason):
    content = layout.format(GOOD, f"{{{row}}}").encode(errors="surrogatepass")
    with pytest.raises(InputError, match=f"(line|item) 2.*{reason}"):
        load(content, reward="auto")
    data = load(content, reward="auto", drop_bad_rows=True)
    assert (pairs(data), list(data.dropped.values())) == ([("say 1", 1)], [1])


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("rows.jsonl", GOOD + '\n{"prompt": "', '"}\n' + GOOD),
        ("rows.json", f'[{GOOD}, {{"prompt": "', f'"}}, {GOOD}]'),
        ("rows.csv", 'prompt,answer\n"', '",1'),
    ],
    ids=["lines", "list", "table"],
)
def test_a_huge_row_is_never_held_whole(load, name, start, end):
    content = gzip.compress(start.encode()) + gzip.compress(b"say " * 2**18) * 200 + gzip.compress(end.encode())
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"(line|item) 2 .*limit of \d+ MiB"):
            load(content, name + ".gz")
        if name != "rows.csv":
            assert len(load(content, name + ".gz", drop_bad_rows=True).rows) == 2
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def test_a_huge_row_in_parquet_is_refused_or_counted(load, monkeypatch):
    monkeypatch.setattr("megatron_rl.trainer.data.arrow.MAX_ROW_BYTES", 1000)
    rows = [{**row, "note": "x" * 5000 * (row["answer"] == 3)} for row in NUMBERED]
    with pytest.raises(InputError, match="rows 3 to 4 is over the limit"):
        load(rows, "rows.parquet")
    assert [row.label for row in load(rows, "rows.parquet", drop_bad_rows=True).rows] == [0, 1, 2, 4, 5, 6]


def test_a_float_label_is_the_number_that_was_written(load):
    narrow = pyarrow.array([{"ground_truth": 2.7}], pyarrow.struct({"ground_truth": pyarrow.float32()}))
    files = {
        "2.7": load(pyarrow.table({"prompt": ["a"], "reward_model": narrow}), "rows.parquet", "last_number"),
        "0.00001": load([{"prompt": "a", "answer": 1e-5}], reward="last_number"),
        "0.00002": load("prompt,answer\na,2e-05", "rows.csv", "last_number"),
    }
    for text, data in files.items():
        assert last_number(Attempt(text=text, stopped=True, label=data.rows[0].label, row={})) == 1


@pytest.mark.parametrize(("other", "accepted"), [("[7]", "1"), ('["x"]', "1"), ("7", "[0, 1]"), ("[2, 5]", "[0, 1]")])
def test_a_label_is_an_interval_unless_its_column_holds_lists(load, other, accepted):
    label = load(as_table(["prompt", "answer"], ["a", "[0, 1]"], ["b", other]), "rows.csv", "math").rows[0].label
    for answer in ("1", "[0, 1]"):
        assert math(Attempt(text=rf"\boxed{{{answer}}}", stopped=True, label=label, row={})) == (answer == accepted)


def test_an_unused_column_of_a_parquet_file_cannot_fail_later(load):
    table = pyarrow.Table.from_pylist(NUMBERED[:2])
    times = pyarrow.array([[1_000_000_001]] * 2, pyarrow.list_(pyarrow.timestamp("ns")))
    [time] = load(table.append_column("at", times), "rows.parquet").rows[1].columns["at"]
    assert (type(time), time) == (datetime.datetime, datetime.datetime(1970, 1, 1, 0, 0, 1))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_a_response_that_was_voted_down_is_not_imitated(load, name):
    rows = [{"prompt": "a", "completion": text, "label": text == "good"} for text in ("bad", "good", "worse")]
    content = as_table(rows[0], *(row.values() for row in rows)) if name.endswith(".csv") else rows
    data = load(content, name, "auto", with_responses=True)
    assert ([row.response for row in data.rows], data.label_key) == (["good"], None)
    assert data.dropped == {"the response is voted down by 'label'": 2}
    assert len(load(content, name, "auto").rows) == 3


@pytest.mark.parametrize("response", ["", " ", [{"role": "assistant", "content": None}]])
def test_an_empty_response_is_a_bad_row(load, response):
    with pytest.raises(InputError, match="line 2: 'response' must be text"):
        load([{"prompt": "a", "response": "b"}, {"prompt": "a", "response": response}], with_responses=True)


def test_a_row_that_does_not_fit_is_counted_once(load, tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.chat_template += "{{ raise_exception('no nines') if '9' in messages[0].content else '' }}"
    rows = [("1", "1", "1"), ("1 2 3", "1", "1"), ("1", "1 2 3", "1"), ("1", "1", "1 2"), ("9", "1", "1")]
    records = [dict(zip(("prompt", "hint", "response"), row, strict=True)) for row in rows]
    data = load(records, with_responses=True, teacher_prompt_key="hint")
    assert [data.fits(row, tokenizer, 6, with_response=True) for row in data.rows] == [True] + [False] * 4
    assert [data.fits(row, tokenizer, 5) for row in data.rows] == [True, False, False, True, False]
    assert data.dropped == {"the prompt and the response are over 6 tokens": 3, "the chat template refuses the row": 1}
    assert "line 5: no nines" in str(data)
    with pytest.raises(InputError, match=r"packing\.max_tokens"):
        [data.fits(row, tokenizer, 3) for row in data.rows]
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.chat_template = None
    with pytest.raises(InputError, match="has no chat template"):
        data.fits(data.rows[0], tokenizer, 6)


@pytest.mark.parametrize("share", [True, False])
def test_a_pair_fits_exactly_when_its_micro_batch_does(tmp_path, share):
    # Words of the prompt, of the start that the responses have in common, and of the rest of each.
    sizes = product((1, 20), (0, 3, 11, 12, 13), (1, 3), (1, 3))
    rows = [
        {"prompt": "1 " * asked, "chosen": "2 " * common + "3 " * one, "rejected": "2 " * common + ending * other}
        for asked, common, one, other in sizes
        for ending in ("3 ", "4 ")
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    data, tokenizer = PromptFile(DataConfig(path=tmp_path / "pairs.json"), with_pairs=True), save_tokenizer(tmp_path)
    for row in data.rows:
        size = build_pack(data.pair(row, tokenizer), share=share).computed_tokens
        limit = max(size, *(len(one.prompt) + len(one.response) for one in data.pair(row, tokenizer)))
        assert data.pair_fits(row, tokenizer, limit, share=share)
        assert not data.pair_fits(row, tokenizer, limit - 1, share=share)


def test_drawing_ends_when_two_limits_together_leave_no_row(load, tmp_path):
    data, tokenizer = load([{"prompt": "1"}, {"prompt": "1 2 3"}], max_prompt_tokens=5), save_tokenizer(tmp_path)
    with pytest.raises(InputError, match="Every prompt"):
        [data.fits(row, tokenizer, 3) for row in islice(data.draws(0, tokenizer=tokenizer), 9)]


def test_a_huge_prompt_is_not_tokenized_whole(load, tmp_path, monkeypatch):
    data, tokenizer = load([{"prompt": "say " * 500_000}, {"prompt": "say " * 30_000}]), save_tokenizer(tmp_path)
    sizes, tokenize = [], type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, text, **more: sizes.append(len(text)) or tokenize(self, text, **more)
    )
    assert [data.fits(row, tokenizer, 30_003) for row in data.rows] == [False, True]
    assert not data.fits(data.rows[1], tokenizer, 30_002)
    assert sum(sizes) < 1_000_000


TURNS = (
    "{% for m in messages %}{{ m.role }} BODY END {% endfor %}{% if add_generation_prompt %}assistant OPEN{% endif %}"
)
FIELDS = "{{ m.reasoning_content }} {{ m.content or '' }} {{ m.tool_calls[0].name if m.tool_calls else '' }}"
WITHOUT_THOUGHTS = "{{ m.content.split('</think>')[-1] }}"
THOUGHT = "<think> 1 </think> 3"


@pytest.mark.parametrize(
    ("body", "end", "opening", "reply", "wanted"),
    [
        (FIELDS, "<end>", "", {"content": "3"}, "3 <end>"),
        (FIELDS, "</s> <end>", "", {"content": "3"}, "3 </s>"),
        (FIELDS, "", "", {"content": "3"}, "3 </s>"),
        (FIELDS, "</s>", "", {"content": "3 </s>"}, "3 </s>"),
        (FIELDS, "<end>", "", {"content": "3", "reasoning_content": "1"}, "1 3 <end>"),
        (FIELDS, "<end>", "", {"content": None, "tool_calls": [{"name": "7"}]}, "7 <end>"),
        (FIELDS, "</s>", "<think>", {"content": THOUGHT}, "1 </think> 3 </s>"),
        (WITHOUT_THOUGHTS, "</s>", "<think>", {"content": THOUGHT}, "1 </think> 3 </s>"),
        (WITHOUT_THOUGHTS, "</s>", "<think>", {"content": "3", "reasoning_content": "1"}, "1 </think> 3 </s>"),
        (WITHOUT_THOUGHTS, "</s>", "", {"content": THOUGHT}, THOUGHT + " </s>"),
        ("<think> </think> {{ m.content }}", "</s>", "<think>", {"content": THOUGHT}, "1 </think> 3 </s>"),
        (FIELDS, "</s>", "<think> </think>", {"content": "3"}, "3 </s>"),
        (FIELDS, "</s>", "<think> </think>", {"content": THOUGHT}, "prompt has turned off"),
        (WITHOUT_THOUGHTS, "</s>", "", {"content": "3", "tool_calls": [{"name": "7"}]}, "leaves out the response's"),
    ],
)
def test_a_response_is_encoded_as_the_template_writes_it(load, tmp_path, body, end, opening, reply, wanted):
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.add_tokens(["<think>", "</think>", "<end>"])
    tokenizer.chat_template = TURNS.replace("BODY", body).replace("END", end).replace("OPEN", opening)
    data = load([{"messages": [*ASK, {"role": "assistant", **reply}]}, {"messages": ASK + REPLY}], with_responses=True)
    if data.fits(data.rows[0], tokenizer, with_response=True):
        assert (
            tokenizer.convert_ids_to_tokens(data.demonstration(data.rows[0], tokenizer)[0].response.tolist())
            == wanted.split()
        )
    else:
        assert wanted in str(data)


@pytest.mark.parametrize("response", ["3", "3 </s>"])
def test_without_a_template_one_end_token_follows_a_response(load, tmp_path, response):
    data = load([{"prompt": "say ", "response": response}], with_responses=True, chat_template=False)
    tokenizer = save_tokenizer(tmp_path)
    assert tokenizer.convert_ids_to_tokens(data.demonstration(data.rows[0], tokenizer)[0].response.tolist()) == [
        "3",
        "</s>",
    ]


def test_a_fingerprint_is_the_one_that_earlier_checkpoints_hold(load):
    found = [load(NUMBERED), load(json.dumps(NUMBERED).encode("utf-16")), load(TABLE.encode("utf-8-sig"), "rows.csv")]
    assert [data.fingerprint for data in found] == ["118406c33a60067a", "e13a480926710acc", "e94f3db4c20a2b18"]


@pytest.mark.parametrize("label", ["n/a", "NaN", "#DIV/0!", r"\text{}", r"\(\mathrm{ }\)"])
def test_a_label_that_stands_for_none_is_refused_at_the_start(tmp_path, label):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "say 1", "answer": label}))
    with pytest.raises(InputError, match="line 1: the reward math needs a formula or a number"):
        PromptFile(DataConfig(path=tmp_path / "rows.jsonl"), reward="auto")
