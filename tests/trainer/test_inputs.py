"""The files that a user hands to the trainer."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from megatron_rl import InputError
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
def test_a_users_reward_gets_the_label_that_the_first_release_gave_it(tmp_path, columns, label):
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
