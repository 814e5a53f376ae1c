"""Files as other programs store them: compressed, in shards, with stray quotes, and with columns that no run uses."""

import bz2
import csv
import datetime
import gzip
import io
import itertools
import json
import lzma
import pickle
import random
import tracemalloc
import uuid
import zipfile
from decimal import Decimal

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from megatron_rl import InputError
from megatron_rl.trainer.data import DataConfig, PromptFile
from megatron_rl.trainer.data.formats import open_sources
from megatron_rl.trainer.data.source import Unpadded

ROWS = [(f"say {n}", str(n)) for n in range(4)]


def zstd(raw):
    return pyarrow.compress(raw, "zstd", asbytes=True)


def zstd_frames(raw):
    """As pzstd writes them, each after a frame to be skipped."""
    return b"".join(b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstd(raw[at : at + 99]) for at in range(0, len(raw) + 1, 99))


COMPRESSIONS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd, ".zstd": zstd_frames}


def jsonl(rows):
    return "".join(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in rows)


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def parquet(columns, names=None):
    pyarrow.parquet.write_table(pyarrow.table(columns, names=names), raw := io.BytesIO(), row_group_size=3)
    return raw.getvalue()


def pairs(path, **options):
    return [(row.prompt, row.label) for row in PromptFile(DataConfig(path=path, **options)).rows]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


TEXTS = [
    "Café 😀 中文",
    'say "hi"',
    '"Hi," she said',
    "a, b; c | d",
    "one\ntwo",
    " 3",
    "\\frac{1}{2}",
    "a\u2028b",
    "007",
]
# "\udcff" stands for a byte that is not UTF-8.
JUNK_JSON = [
    "NaN",
    "-Infinity",
    "1e999",
    "9" * 5000,
    r'"\ud83d"',
    r'{"\ude00": [1, "a"]}',
    '"\udcff"',
    '"a\tb"',
    "null",
]
JUNK_CELLS = ["", "NaN", "\udcff", "\0", "x" * 200_000, '5" nail', "[{'role': 1, 'content':", "one\n\ntwo", "prompt"]
BAD_TEXT = pyarrow.array([b"caf\xe9"]).view("string")
JUNK_ARRAYS = [
    BAD_TEXT,
    BAD_TEXT.dictionary_encode(),
    pyarrow.StructArray.from_arrays([BAD_TEXT, pyarrow.array([1])], ["twice", "twice"]),
    pyarrow.ListArray.from_arrays([0, 1], pyarrow.array(["a"]).dictionary_encode()),
    pyarrow.array([2**52], pyarrow.timestamp("ms")),
    pyarrow.array([[1]], pyarrow.list_(pyarrow.timestamp("ns", "Mars/Olympus"))),
    pyarrow.array([2**31 - 1], pyarrow.date32()),
    pyarrow.array([2**62], pyarrow.duration("s")),
    pyarrow.array([2**64 - 1], pyarrow.uint64()),
    pyarrow.array([float("nan")], pyarrow.float32()),
    pyarrow.array([Decimal("1" * 60 + ".5")]),
    pyarrow.array([{"bytes": b"\x89PNG\0", "path": None}]),
    pyarrow.array([[([1], 1), ([1], 2)]], pyarrow.map_(pyarrow.list_(pyarrow.int8()), pyarrow.int8())),
    pyarrow.array([[("a", 1), ("a", 2)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
    pyarrow.array([uuid.UUID(int=1).bytes], pyarrow.uuid()),
    *(pyarrow.array([text], pyarrow.json_()) for text in ("{not JSON", r'"\ud83d"', "[" * 5000)),
    pyarrow.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2), "f4")),
    pyarrow.array([[1.5]], pyarrow.list_view(pyarrow.float32())),
    pyarrow.array([[1.5]], pyarrow.list_(pyarrow.float32(), 1)),
    pyarrow.array(["a"], pyarrow.string_view()),
    pyarrow.nulls(1),
]


def variant(rows, generator):
    """Return the suffix and the bytes of a file with these prompts and answers."""
    pick = generator.choice
    names = [
        "prompt",
        "answer",
        *generator.choices(["", "note", "note", "Note", "__index_level_0__"], k=pick([0, 2, 4])),
    ]
    generator.shuffle(names)
    suffix, encoding = pick([".jsonl", ".json", ".csv", ".tsv", ".parquet"]), pick(["utf-8", "utf-8-sig", "utf-16"])
    records = [dict(zip(["prompt", "answer"], row, strict=True)) for row in rows]
    if suffix == ".parquet":
        kind = pick([pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.dictionary("int8", "string")])
        columns = [
            pyarrow.array([record[name] for record in records], kind)
            if name in ("prompt", "answer")
            else pyarrow.chunked_array([junk := pick(JUNK_ARRAYS)] * len(rows), junk.type)
            for name in names
        ]
        raw = parquet(columns, names)
    else:
        if suffix in (".csv", ".tsv"):
            cells = [[record.get(name) or pick(JUNK_CELLS) for name in names] for record in records]
            delimiter, quoting = "\t" if suffix == ".tsv" else pick(",;|"), pick([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            text = table([names, *cells], delimiter=delimiter, quoting=quoting).replace(
                "\n", pick(["\n", "\r\n", "\r"])
            )
        else:
            escape = pick([True, False])
            values = [{key: json.dumps(text, ensure_ascii=escape) for key, text in row.items()} for row in records]
            lines = [
                "{" + ", ".join(f'"{name}": {row.get(name) or pick(JUNK_JSON)}' for name in names) + "}"
                for row in values
            ]
            text = "\n".join(lines) if suffix == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
            text = text.replace("\n", pick(["\n", "\r\n"]))
        raw = text.encode(encoding, "surrogatepass" if encoding == "utf-16" else "surrogateescape")
    packing = pick(["", *COMPRESSIONS])
    return suffix + packing, COMPRESSIONS.get(packing, bytes)(raw)


def test_any_variant_of_a_file_reads_as_the_clean_one(write, tmp_path):
    for seed in range(150):
        generator = random.Random(seed)
        rows = [(generator.choice(TEXTS), generator.choice(TEXTS)) for _ in range(8)]
        cuts = [0, *sorted(generator.choices(range(9), k=generator.randrange(3))), 8]
        for shard, (start, end) in enumerate(itertools.pairwise(cuts)):
            suffix, raw = variant(rows[start:end], generator)
            write(f"{seed}/part-{shard}{suffix}", raw)
        data = PromptFile(DataConfig(path=tmp_path / f"{seed}/part-*"))
        assert [(row.prompt, row.label) for row in data.rows] == rows, f"seed {seed}"
        for row in data.rows:  # as a reward's process gets it, and might print it
            json.dumps(pickle.loads(pickle.dumps(row.columns)), ensure_ascii=False, default=repr).encode()


@pytest.mark.parametrize("junk", JUNK_ARRAYS, ids=lambda array: str(array.type)[:30])
def test_an_unused_column_of_any_type_leaves_the_row_whole(write, junk):
    path = write("rows.parquet", parquet({"prompt": ["a"] * 4, "junk": pyarrow.chunked_array([junk] * 4)}))
    columns = [row.columns for row in PromptFile(DataConfig(path=path)).rows]
    assert [(row["prompt"], list(row)) for row in pickle.loads(pickle.dumps(columns))] == [
        ("a", ["prompt", "junk"])
    ] * 4


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("rows.jsonl", r'{"prompt": "a", "info": {"gold": "1", "note": "caf\ud83d"}}', "half a surrogate pair"),
        ("rows.json", '[{"prompt": "a", "info": {"gold": "1", "note": "caf\udce9"}}]', "not UTF-8"),
        ("rows.csv", "prompt,info.gold,info.note\na,1,caf\udce9", "not UTF-8"),
        (
            "rows.parquet",
            parquet({"prompt": ["a"], "info": pyarrow.StructArray.from_arrays([["1"], BAD_TEXT], ["gold", "note"])}),
            "not UTF-8",
        ),
    ],
    ids=["jsonl", "json", "csv", "parquet"],
)
def test_broken_text_is_a_bad_row_only_where_it_is_used(write, name, content, reason):
    [source] = open_sources(DataConfig(path=write(name, content)), held_out=False)
    [scanned], row = source.scan({"prompt", "info.gold"}), source.read(0)
    assert (scanned["prompt"], row.get("info.note") or row["info"]["note"]) == ("a", "caf\ufffd")
    with pytest.raises(InputError, match=f"[12] .*{reason}.* in 'info.note'"):
        pairs(write(name, content), label_key="info.note")


def test_two_columns_of_one_name_are_refused_only_if_it_is_used(write):
    names, cells = ["prompt", "note", "note"], ["a", "1", "2"]
    for path in write("a.csv", table([names, cells])), write("a.parquet", parquet([[cell] for cell in cells], names)):
        assert PromptFile(DataConfig(path=path)).rows[0].columns == {"prompt": "a", "note": "1", "note.1": "2"}
        with pytest.raises(InputError, match="two columns named 'note'"):
            pairs(path, label_key="note")


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst"])
def test_a_compressed_file_that_is_cut_off_is_refused(write, suffix):
    first, second = (COMPRESSIONS[suffix](jsonl(rows).encode()) for rows in (ROWS[:2], ROWS[2:]))
    assert pairs(write("b.jsonl" + suffix, first + second)) == ROWS
    shards = write("a.jsonl", jsonl(ROWS)).with_name("*")
    for size in {*range(len(first + second))} - {len(first)}:  # one whole frame is a whole file
        write("b.jsonl" + suffix, (first + second)[:size])
        with pytest.raises(InputError, match=r"b\.jsonl"):
            pairs(shards)


def test_a_pattern_gives_each_file_with_rows_once_and_in_order(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name, row in zip(["a.jsonl", "b/c/d.jsonl", "e[1].jsonl", "e1.jsonl"], ROWS, strict=True):
        write(f"run[2]/{name}", jsonl([row]))
    for name, content in {
        "_SUCCESS": "",
        ".a.crc": "\0",
        "b/header.csv": "prompt,answer\n",
        "b/none.json": "[]",
    }.items():
        write(f"run[2]/{name}", content)
    (tmp_path / "run[2]/z.jsonl").symlink_to("a.jsonl")
    everything = [ROWS[at] for at in (0, 1, 3, 2)]
    assert pairs("~/run[2]/**") == pairs("run[2]/**/*.jsonl") == everything
    assert pairs("run[2]/e[1].jsonl") == [ROWS[2]]
    assert pairs(["run[2]/e[0-9].jsonl", "run[2]/a.jsonl", tmp_path / "run[2]/e1.jsonl"]) == [ROWS[3], ROWS[0]]
    with pytest.raises(InputError, match=r"data/\*\.csv matches no file"):
        pairs(["run[2]/a.jsonl", "data/*.csv"])
    with pytest.raises(InputError, match="has no rows"):
        pairs("run[2]/b/*.json")


@pytest.mark.parametrize(
    ("array", "wanted"),
    [
        (pyarrow.array([[2.7, None, 1e-5]], pyarrow.list_(pyarrow.float32())), [2.7, None, 1e-5]),
        (pyarrow.array(np.array([0.1], "f2")), 0.1),
        (pyarrow.array([[Decimal(text) for text in ("2.50", "100.00", "0", "1E-7")]]), [2.5, 100, 0, 1e-7]),
        (pyarrow.array([Decimal("0.1234567890123456789012345678901000")]), "0.1234567890123456789012345678901"),
        (pyarrow.array([["é".encode(), b"", b"\xff"]]), ["é", "", b"\xff"]),
        (pyarrow.array([{"bytes": b"<svg/>"}]), {"bytes": b"<svg/>"}),
        (pyarrow.array([[("a", 0.1), ("b", None)]], pyarrow.map_("string", pyarrow.float32())), {"a": 0.1, "b": None}),
        (pyarrow.array(['{"a": [1, "2"]}'], pyarrow.json_()), {"a": [1, "2"]}),
        (pyarrow.array([[{"a": 1}, None, {"b": []}]]), [{"a": 1, "b": None}, None, {"a": None, "b": []}]),
        (pyarrow.array([10**9 + 1], pyarrow.timestamp("ns")), datetime.datetime(1970, 1, 1, 0, 0, 1)),
    ],
    ids=lambda value: str(getattr(value, "type", ""))[:30],
)
def test_arrows_values_are_those_that_were_written(write, array, wanted):
    column = pyarrow.chunked_array([pyarrow.nulls(1, array.type), array])
    path = write("rows.parquet", parquet({"prompt": ["a", "b"], "value": column}))
    [source] = open_sources(DataConfig(path=path), held_out=False)
    for records in (source.scan({"value"}), map(source.read, range(2))):
        assert json.dumps([record["value"] for record in records], default=repr) == json.dumps(
            [None, wanted], default=repr
        )


def test_a_dictionary_does_not_count_towards_each_rows_size(write, monkeypatch):
    monkeypatch.setattr("megatron_rl.trainer.data.arrow.MAX_ROW_BYTES", 2500)
    texts = pyarrow.array([letter * 1000 for letter in "abc"])
    for column in (texts.dictionary_encode(), texts.cast(pyarrow.string_view())):
        assert len(pairs(write("rows.parquet", parquet({"prompt": column})))) == 3


def test_a_data_sets_features_are_read_as_datasets_gives_them(datasets, tmp_path):
    tools = [{"name": "f", "parameters": {"unit": {"default": None}}}, {"name": "g"}]
    rows = [
        {"prompt": "a", "tools": tools, "info": {"gold": [1, "x"]}, "kind": 1, "grid": [[1, 2]]},
        {"prompt": "b", "tools": None, "info": {"gold": "text"}, "kind": 0, "grid": [[3, 4]]},
    ]
    features = {
        "prompt": datasets.Value("string"),
        "tools": datasets.List(datasets.Json()),
        "info": {"gold": datasets.Json()},
        "kind": datasets.ClassLabel(names=["easy", "hard"]),
        "grid": datasets.Array2D((1, 2), "int32"),
    }
    data = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "folder/train.parquet")
    for path in ("saved", "folder", "folder/train.parquet"):
        [source] = open_sources(DataConfig(path=tmp_path / path), held_out=False)
        assert [source.read(0), source.read(1)] == list(data) == rows
        assert isinstance(source.read(0)["tools"][0]["parameters"]["unit"], Unpadded)


@pytest.mark.parametrize("feature", ["Image", "Audio", "Video", "NotYetInvented"])
def test_media_in_a_folder_need_no_decoder(datasets, write, feature):
    described = json.dumps({"info": {"features": {"media": {"_type": feature}}}})
    rows = pyarrow.table({"prompt": ["a"], "media": [{"bytes": b"\xff", "path": "a.bin"}]})
    pyarrow.parquet.write_table(rows.replace_schema_metadata({"huggingface": described}), raw := io.BytesIO())
    [row] = PromptFile(DataConfig(path=write("set/train.parquet", raw.getvalue()).parent)).rows
    assert row.columns == rows.to_pylist()[0]


@pytest.mark.parametrize("notes", [("1", '"a"'), ('{"a": 1}', "[2]"), ("1", '1, "more": 2'), ("1", r'"\ud83d"')])
@pytest.mark.parametrize("files", ["train-0 train-0", "train-0 train-1"])
def test_a_folders_json_files_need_not_agree_on_unused_columns(datasets, write, notes, files):
    folder = write("set/test.jsonl", jsonl(ROWS[3:])).parent
    for name, note, (prompt, answer) in zip(files.split(), notes, ROWS, strict=False):
        with (folder / f"{name}.jsonl").open("a") as file:
            file.write(f'{{"prompt": "{prompt}", "answer": "{answer}", "note": {note}}}\n')
    assert (pairs(folder), pairs(folder, split="test")) == (ROWS[:2], ROWS[3:])


def test_a_stray_quote_in_a_folders_table_is_refused(datasets, write):
    assert pairs(write("good/train.csv", "prompt,answer\nsay 1,1\n").parent) == [("say 1", 1)]
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("train.csv", "prompt,answer\nsay 1,1\n")
    assert pairs(write("zipped/train.csv.zip", packed.getvalue()).parent) == [("say 1", 1)]
    with pytest.raises(InputError, match=r"train\.csv, line 2 has a quote"):
        pairs(write("bad/train.csv", 'prompt,answer\n"say 1,1\nsay 2",2\n').parent)


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
@pytest.mark.parametrize("names", ["prompt answer", "answer prompt", "note prompt answer", "prompt answer note"])
def test_stray_quotes_never_merge_rows(write, delimiter, names):
    names = names.split()
    values = {"prompt": ["say a", "b", "say c", "d?"], "answer": ["1", "x", "3", "y z"], "note": ["n", "", "", "m"]}
    grid = [names, *zip(*map(values.get, names), strict=True)]
    places = list(itertools.product(range(len(grid)), range(len(names)), ['"{}', '{}"']))
    strays = [[(row, at, form)] for row, at, _ in places[::2] for form in ('"{}', '{}"', '{0:.1}"{0}')]
    for chosen in [*strays, *itertools.combinations(places, 2)]:
        cells = [list(row) for row in grid]
        for row, at, form in chosen:
            cells[row][at] = form.format(cells[row][at])
        text = "\n".join(map(delimiter.join, cells))
        try:
            [source] = open_sources(DataConfig(path=write("rows.csv", text)), held_out=False)
        except InputError:
            continue
        records = list(source.scan({"prompt", "answer"}))
        if all(isinstance(record, dict) and {"prompt", "answer"} <= record.keys() for record in records):
            assert len(records) == 4, text
            assert not any(delimiter in (cell or "") for record in records for cell in record.values()), text


@pytest.mark.parametrize("delimiter", ",;\t")
def test_real_cells_of_several_lines_are_read(write, delimiter):
    texts = [
        "Hello, world\nplease; thanks",
        "Roses are red,\nviolets are blue",
        "Find f(1,2)\nand stop",
        "Let $x,y$ be real.\nFind x.",
        "It costs $1,250 a year.\nHow much?",
        "def f(a, b):\n\treturn a",
        "Given\na,b\n1,2\nsum them",
        '"Hi," she said.\n"Bye"',
    ]
    rows = [(text, "1") for text in texts]
    assert pairs(write("a.csv", table([("prompt", "answer"), *rows], delimiter=delimiter))) == rows
    assert pairs(write("b.csv", table([("answer", "prompt"), *map(reversed, rows)], delimiter=delimiter))) == rows
    doubtful = [("prompt", "answer"), (f"a{delimiter}1\nb", "2")]
    with pytest.raises(InputError, match="put quotes around all cells"):
        pairs(write("c.csv", table(doubtful, delimiter=delimiter)))
    assert pairs(write("c.csv", table(doubtful, delimiter=delimiter, quoting=csv.QUOTE_ALL))) == doubtful[1:]


@pytest.mark.parametrize("count", [0, 12, 300])
@pytest.mark.parametrize(
    ("answers", "merged"),
    [
        (["yes", "no"], '"Hello he said,yes\nQ2,no\nwhat is 5",no'),
        (["yes"], '"Hello, he said,no\nwhat is 5",yes'),
        (["1", "2"], '"Hello he said,yes\nwhat is 5",no'),
        (["1", "2"], '"What is 100+100,200\nwhat is 5",5'),
        ([f"It is {n} m long." for n in range(300)], '"Hello he said,It is a greeting.\nwhat is 5",It is a length.'),
        (["So\n#### 1"], 'Say one,"1\nSay two,2"'),
    ],
)
def test_real_cells_of_several_lines_do_not_excuse_stray_quotes(write, count, answers, merged):
    rows = [("prompt", "answer"), *(("Well, then.\nWhat?", answers[n % len(answers)]) for n in range(count))]
    line = table(rows).count("\n") + 1
    with pytest.raises(InputError, match=f"line {line} has a quote that takes in"):
        pairs(write("rows.csv", table(rows) + merged))


@pytest.mark.parametrize(
    ("others", "row"),
    [
        ([], ("Tom earns $1,200\nHow much in a year?", "14400")),
        (ROWS, ("Tom earns $1,200\nHow much in a year?", "14400")),
        ([], ("b", "So\nx = 8,000")),
        (ROWS[:3], ("Add x,y\nHow much?", "3")),
        ([("write", "y = 2"), ("read", "z = 3"), ("print", "f(z)")], ("read", "x = 1\na,b = x")),
        ([("read", "y = 2"), ("write", "z = 3")] * 10, ("read", "x = 1\nleft,right = x")),
        ([("Is it?", "yes"), ("Is it not?", "no")] * 2, ("Take pears,apples and plums\nAre they fruit?", "yes")),
    ],
)
def test_a_cell_whose_lines_are_unlike_the_other_rows_is_read(write, others, row):
    rows = [*others, row]
    assert pairs(write("rows.csv", table([("prompt", "answer"), *rows]))) == rows


def test_beside_free_text_a_column_of_code_is_trusted_with_a_cell_that_looks_like_rows(write):
    rows = [("prompt", "answer"), *((f"Task {n}", f"a,b = {n},1\nprint(a)") for n in range(3))]
    rows.append(("Swap them", "x = 1\nreturn x,y"))
    assert pairs(write("rows.csv", table(rows))) == rows[1:]


@pytest.mark.parametrize(
    "text",
    [
        'prompt,answer\nChange for $2,200\n"Change for $1,100\nwhat is 5",5',
        'prompt,answer\n"The sky is, blue\nGrass is", green',
        'prompt, answer\n"Hello he said, yes\nwhat is 5", no',
    ],
)
def test_a_separator_is_not_text_where_the_tables_own_look_the_same(write, text):
    with pytest.raises(InputError, match="has a quote that takes in"):
        pairs(write("rows.csv", text))


@pytest.mark.parametrize("text", ['"Hi," she said', 'a 5" nail', '"not closed'])
def test_a_tsv_file_without_quoting_keeps_its_quotes(write, text):
    rows = [("a", '"Hamlet"'), (text, "1"), ("b", "2")]
    assert pairs(write("rows.tsv", "\n".join(map("\t".join, [("prompt", "answer"), *rows])))) == rows


@pytest.mark.parametrize("header", ['prompt,answer,"Score\n(a, b)"', 'prompt,"Score\nin %",answer', "prompt,,answer"])
def test_an_unused_columns_name_may_be_empty_or_have_two_lines(write, header):
    assert pairs(write("rows.csv", header + "\na,1,1")) == [("a", "1")]


def test_a_space_after_a_separator_is_text_unless_the_header_has_one(write):
    assert pairs(write("a.csv", "prompt,answer\nThe sky is, blue")) == [("The sky is", " blue")]
    assert pairs(write("b.csv", 'answer, prompt\n1, "a, b"')) == [("a, b", "1")]


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "What is it?"), ("a.tsv", "😀 这是什么"), ("a.csv", "a, b\n" * 40)]
)
def test_a_table_takes_at_most_three_times_its_size(write, monkeypatch, name, text):
    monkeypatch.setattr("megatron_rl.trainer.data.formats._CHUNK_BYTES", 2**14)  # as small a share as of a large file
    rows = [("prompt", "answer"), *((f"{text} {n * 7919}", n) for n in range(400_000 // (len(text) + 15)))]
    path = write(name, table(rows, delimiter="\t" if name.endswith(".tsv") else ","))
    pairs(write("first.csv", table(rows[:2])))  # so that imports are not counted
    tracemalloc.start()
    try:
        data = PromptFile(DataConfig(path=path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * path.stat().st_size
    assert [(row.prompt, int(row.label)) for row in data.rows[::-7]] == rows[:0:-7]
