"""The files that a user hands to the trainer."""

import errno
import json
import sys
import warnings
from pathlib import Path

import pytest
from typer.testing import CliRunner

from megatron_rl import InputError, RolloutError, WorkerError
from megatron_rl.cli import app
from megatron_rl.losses import OPSM, GRPOLoss
from megatron_rl.trainer import Attempt
from megatron_rl.trainer.config import DataConfig
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.plugins import build_loss
from megatron_rl.trainer.rewards import last_number
from tests.support.runs import RUN, save_tokenizer

ROWS = [{"question": "one\u2028line", "answer": 0}, {"question": "two", "answer": "so #### 2,125"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def test_the_demo_config_reads_with_overrides():
    overrides = ["optimizer.lr=2e-6", "loss.corrections.0.delta=0.5", "parallel.dp=2"]
    config = read_config(Path(__file__).parents[2] / "examples" / "demo.yaml", overrides)
    assert (config.optimizer.lr, config.worker_config().parallel.dp) == (2e-6, 2)
    assert build_loss(config.loss) == GRPOLoss(corrections=(OPSM(delta=0.5),))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_as_it_was_meant(tmp_path, encoding):
    text = RUN.replace("1e-2", "1e-6").replace("output_dir: out", "output_dir: 2026-01-31").replace("\n", "\r\n\r\n")
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    config = read_config(tmp_path / "run.yaml", ["data.system_prompt=End in #### and a number", "data.label_key=no"])
    assert (config.optimizer.lr, config.output_dir) == (1e-6, Path("2026-01-31"))
    assert (config.data.system_prompt, config.data.label_key) == ("End in #### and a number", "no")


@pytest.mark.parametrize("mistake", ["steps: 3", "\tseed: 1"], ids=["repeated-key", "tab"])
def test_bad_yaml_is_reported_by_line(tmp_path, mistake):
    (tmp_path / "run.yaml").write_text(RUN + mistake)
    with pytest.raises(InputError, match=r"(?s)run\.yaml cannot be read.*line 8"):
        read_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.clip_gard=1", "optimizer: Unknown key 'clip_gard'. Did you mean 'clip_grad'?"),
        ("steps", "must look like key=value"),
        ("steps.x=1", "cannot be applied"),
        ("version=2", "version: Input should be 1"),
        ("reward.timeout=1e9", "reward.timeout: Input should be less than or equal to 1000000"),
        ("seed=" + "9" * 30, "over 64 bits"),
        ("optimizer.lr=true", "optimizer.lr: Input should be a number, not true"),
        ("loss.kl_coef=true", "loss.kl_coef: Input should be a number, not true"),
        ("loss={name: sum, terms: [{name: sft, weight: true}]}", "terms.0.weight: Input should be a number"),
        ("loss.corrections=[{name: opsm, 1: 2}]", "has no option 1"),
        ("loss.name=[grpo]", "loss.name must be one name"),
        ("data.system_prompt=a\udcff", "a byte that is not UTF-8"),
        ('data={path: a, system_prompt: "\\ud83d"}', "half a surrogate pair"),
        ('data={path: a, system_prompt: "one\ntwo"}', "would join the lines"),
        ("loss" + ".a" * 40 + "=1", "more than 32 levels"),
        ("loss.name=grop", "Did you mean 'grpo'?"),
        ("loss.name=nowhere:Loss", "cannot be imported"),
        ("loss.clip_hi=0.3", "Did you mean 'clip_high'?"),
        ("loss.kl_coef=much", "loss.kl_coef: Input should be a valid number"),
        ("loss.corrections=[{name: opsm}]", "'delta'"),
        ("data.path=absent.jsonl", "data.path=absent.jsonl cannot be read"),
    ],
)
def test_the_command_names_a_bad_option(tmp_path, override, message):
    (tmp_path / "run.yaml").write_text(RUN)
    result = CliRunner().invoke(app, ["train", str(tmp_path / "run.yaml"), override])
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
        "\n".join(LINES).encode("utf-16"),
        "\n".join(LINES).replace("question", "Question").encode(),
        json.dumps(ROWS, indent=2).encode(),
    ],
    ids=["plain", "bom-crlf-blank", "utf-16", "letter-case", "json-list"],
)
def test_prompt_files_read_alike(tmp_path, content):
    (tmp_path / "rows").write_bytes(content)
    rows = PromptFile(DataConfig(path=tmp_path / "rows")).rows
    assert [{"question": row.prompt, "answer": row.label} for row in rows] == ROWS


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "has no rows"),
        ([LINES[0], "", "{broken"], "line 3 is not JSON"),
        ([LINES[0], '{"question": "no label"}'], "line 2: 'answer' is missing"),
        (['{"question": "no label", "answer": null}', LINES[0]], "line 1: 'answer' is missing"),
        ([LINES[0], '{"question": " ", "answer": 1}'], "line 2: 'question' is empty"),
        (['{"text": "x"}'], "Set data.prompt_key"),
        (['{"prompt": "x", "question": "y"}'], "Set data.prompt_key to the one"),
        (['{"messages": [{"role": "assistant", "content": "4"}]}'], "ends in an assistant turn"),
    ],
)
def test_a_bad_row_is_reported_by_line(tmp_path, lines, message):
    (tmp_path / "rows").write_text("\n".join(lines))
    with pytest.raises(InputError, match=message):
        PromptFile(DataConfig(path=tmp_path / "rows"))


@pytest.mark.parametrize(
    ("columns", "label"),
    [({"completion": "4", "label": True}, "label"), ({"answer": 4, "reward_model.ground_truth": 5}, "answer")],
)
def test_a_users_reward_gets_the_first_label_column_or_else_the_vote(tmp_path, columns, label):
    (tmp_path / "rows").write_text(json.dumps({"prompt": "say 4", "input": "x", "solution": "y", **columns}))
    data = PromptFile(DataConfig(path=tmp_path / "rows"), reward="mine:reward")
    assert (data.prompt_key, data.label_key) == ("prompt", label)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({"system_prompt": "1"}, "<s> system 1 user say 3 assistant"), ({"chat_template": False}, "<s> say 3")],
)
def test_a_prompt_has_exactly_one_bos(tmp_path, options, wanted):
    (tmp_path / "rows").write_text('{"prompt": "say 3"}')
    data, tokenizer = PromptFile(DataConfig(path=tmp_path / "rows", **options)), save_tokenizer(tmp_path)
    assert tokenizer.convert_ids_to_tokens(data.encode(data.rows[0].prompt, tokenizer)) == wanted.split()


@pytest.mark.parametrize(
    ("text", "label", "reward"),
    [
        ("9 + 9 = 18.", 18, 1),
        ("$2125", "so #### 2,125", 1),
        ("It is 0", 0, 1),
        ("25.0", "025", 1),
        ("20-2", 2, 1),
        ("-18", 18, 0),
        ("18 or 180", 18, 0),
        ("none", 18, 0),
    ],
)
def test_last_number(text, label, reward):
    assert last_number(Attempt(text=text, label=label, stopped=True, row={})) == reward
    assert last_number(Attempt(text=text, label=label, stopped=False, row={})) == 0


TEXTS = [
    "One.\nThen #### two.\n",
    "Answer: 4",
    "  indented ",
    "&a b",
    "!b c",
    "- a",
    "--- a",
    "|",
    '"A" or "B"',
    "'a\nb'",
]


@pytest.mark.parametrize("text", TEXTS)
def test_text_in_an_override_arrives_as_typed(tmp_path, text):
    (tmp_path / "run.yaml").write_text(RUN)
    keys = ("data.system_prompt", "eval.data.system_prompt", "loss.own")
    config = read_config(tmp_path / "run.yaml", [f"{key}={text}" for key in keys])
    assert config.data.system_prompt == config.eval.data["system_prompt"] == text
    assert config.loss["own"] == text


def test_an_override_is_yaml_where_it_is_meant_as_that(tmp_path):
    (tmp_path / "run.yaml").write_text(RUN)
    overrides = [
        "optimizer=lr: 1\nclip_grad: 2",
        'loss={\n"name": "a #\\ud83d\\ude00"\n}',
        "loss.on=true",
        "loss.x=-1e-3",
    ]
    overrides += ["data.label_key='null'", "data.split=null", "output_dir=007", "data.system_prompt=[INST] {a}"]
    config = read_config(tmp_path / "run.yaml", overrides)
    assert (config.optimizer.lr, config.optimizer.clip_grad) == (1, 2)
    assert config.loss == {"name": "a #😀", "on": True, "x": -1e-3}
    assert (config.data.label_key, config.data.split, config.data.system_prompt) == ("null", None, "[INST] {a}")
    assert config.output_dir == Path("007")


def test_an_override_through_an_alias_changes_one_place(tmp_path):
    text = RUN.replace("optimizer:", "optimizer: &shared") + "critic: {optimizer: *shared}\nadvantage: {name: gae}"
    (tmp_path / "run.yaml").write_text(text)
    config = read_config(tmp_path / "run.yaml", ["critic.optimizer.lr=0.5"])
    assert (config.optimizer.lr, config.critic.optimizer.lr) == (1e-2, 0.5)


def multiplied(pattern):
    levels = [f"k{at + 1}: &a{at + 1} " + pattern.replace("X", ", ".join([f"*a{at}"] * 10)) for at in range(9)]
    return "\n".join(["k0: &a0 {b: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(multiplied("[X]"), "10,000 keys and values", id="aliases"),
        pytest.param(multiplied("{<<: [X]}"), "10,000 keys and values", id="merges"),
        pytest.param(f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 100}]", "or of 256 KiB", id="long-aliases"),
        pytest.param("a: &a [*a]", "inside the value that it names", id="circle"),
        pytest.param("a: " + "[" * 20_000, "more than 32 levels", id="deep"),
        pytest.param("#" * 2**20, "limit of 256 KiB", id="large"),
        pytest.param("seed: " + "1" * 5000, "too many digits", id="digits"),
    ],
)
def test_a_config_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(RUN + text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("line", "override"),
    [
        ("", "rollout.sglang.urls=['URL'"),
        ("", "rollout.sglang.urls=URL"),
        ("", "steps.x=URL"),
        ("", "URL"),
        ("", "loss.name=URL"),
        ("url: [URL }", "steps=1"),
        ("url: URL\nurl: URL", "steps=1"),
        ("URL: 1", "steps=1"),
    ],
)
def test_no_error_shows_a_password(tmp_path, line, override):
    url = f"http://me:{'hunter2=/' * 30}@127.0.0.1:1"
    (tmp_path / "run.yaml").write_text(RUN + line.replace("URL", url))
    result = CliRunner().invoke(app, ["train", str(tmp_path / "run.yaml"), override.replace("URL", url)])
    assert result.exit_code == 2
    assert "hunter2" not in result.output


def noted(error):
    error.add_note("Saved step 3.")
    return error


@pytest.mark.parametrize(
    ("error", "status", "shown"),
    [
        (noted(InputError("a \x1b[2J")), 2, "Error: a \\x1b[2J\nSaved step 3.\n"),
        (WorkerError("rank 1 \ud83d"), 1, "Error: rank 1 \\ud83d\n"),
        (RolloutError("http://me:secret@host refused"), 1, "Error: http://***@host refused\n"),
        (OSError(errno.ENOSPC, "No space left", "out"), 1, "Error: [Errno 28] No space left: 'out'\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
        *[(SystemExit(code), 1, f"exit({code!r}) before the command had finished.\n") for code in (None, 0, 256)],
        (SystemExit(143), 143, ""),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_expected_failure_is_a_short_message_and_never_status_0(tmp_path, monkeypatch, error, status, shown):
    def fail(config, source, has_room):
        raise error

    (tmp_path / "run.yaml").write_text(RUN)
    monkeypatch.setattr("megatron_rl.trainer.loop.train", fail)
    result = CliRunner().invoke(app, ["train", str(tmp_path / "run.yaml")])
    assert (result.exit_code, result.output.count("\n")) == (status, shown.count("\n"))
    assert result.output.endswith(shown)


def test_a_warning_and_a_traceback_are_shown_as_text(tmp_path, monkeypatch):
    def fail(config, source, has_room):
        sys.stderr.write(warnings.formatwarning("first \x1b[2J", UserWarning, "file.py", 1))
        raise RuntimeError("second \x1b[2J")

    (tmp_path / "run.yaml").write_text(RUN)
    monkeypatch.setattr("megatron_rl.trainer.loop.train", fail)
    result = CliRunner().invoke(app, ["train", str(tmp_path / "run.yaml")])
    assert result.exit_code == 1
    assert all(part in result.output for part in (r"first \x1b[2J", "Traceback", r"second \x1b[2J"))


def test_a_plugin_that_exits_on_import_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "leaving_loss.py").write_text("import sys\nsys.exit()")
    monkeypatch.syspath_prepend(tmp_path)
    result = CliRunner().invoke(app, ["check-loss", "leaving_loss:Loss"])
    assert result.exit_code == 2
    assert "leaving_loss.py, line 2" in result.output
