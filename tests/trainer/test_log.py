"""A run's output folder, when it starts and when it resumes, and the dashboards."""

import json
import sys
import threading
from contextlib import closing

import pytest

from megatron_rl import InputError
from megatron_rl.trainer.batch import Batch, Response
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.data import Row
from megatron_rl.trainer.log import RunLog
from megatron_rl.trainer.monitors import LogConfig
from tests.support.runs import RUN, read_metrics

ROW = Row("rows, line 1", "say 3", None, 3, None, {})
GRADED = Batch(
    [
        Response(row=ROW, group=0, samples=[], turns=[text], reward=reward, stopped=True)
        for text, reward in {"so-so": 0.5, "failed": None, "good": 1.0, "poor": -1.0}.items()
    ],
    {},
    [],
)


@pytest.fixture
def make_log(tmp_path):
    (tmp_path / "run.yaml").write_text(RUN)
    config = read_config(tmp_path / "run.yaml", [f"output_dir={tmp_path / 'out'}", "steps=4"])
    return lambda **options: closing(RunLog(config.model_copy(update={"log": LogConfig(**options)})))


def run_and_resume(make_log, **options):
    """Three steps, and then from a checkpoint of the second, two more."""
    with make_log(**options) as log:
        log.start()
        log.write("eval", {"loss": 0}, advance=False)
        for loss in (1, 2, 3):
            log.write("rl", {"loss": loss})
            log.write_samples(GRADED)
            log.say("Warning: cannot grade a private response")
    with make_log(**options) as log:
        log.resume(2)
        for loss in (30, 40):
            log.write("rl", {"loss": loss})
    return log.folder


def test_a_resumed_run_keeps_the_lines_up_to_its_step(make_log):
    folder = run_and_resume(make_log)
    assert [(line["step"], line["loss"]) for line in read_metrics(folder)] == list(enumerate([0, 1, 2, 30, 40]))
    samples = list(map(json.loads, (folder / "samples.jsonl").read_text().splitlines()))
    assert [(line["step"], line["worst"]["response"]) for line in samples] == [(1, "poor"), (2, "poor")]
    assert samples[0]["best"] == {"reward": 1, "where": ROW.where, "prompt": "say 3", "label": 3, "response": "good"}
    assert {path.name for path in folder.glob("[!.]*")} == {"metrics.jsonl", "samples.jsonl", "run.yaml"}
    with make_log() as log:
        log.start()
    assert {path.name for path in folder.glob("[!.]*")} == {"earlier-1", "run.yaml"}


def test_transcripts_hold_each_step_once_and_a_change_loses_none(make_log):
    def files(folder):
        return sorted(path.name for path in (folder / "transcripts").iterdir())

    folder = run_and_resume(make_log, transcripts=True)
    assert files(folder) == ["step-000001.jsonl", "step-000002.jsonl"]
    (folder / "transcripts/step-000003.partial").touch()
    with make_log(transcripts=True, peak_tflops=1) as log:
        log.write_transcripts(GRADED, 2, held_out="aime")
        log.resume(1)
    assert files(folder) == ["step-000001.jsonl"]
    assert files(folder / "earlier-1") == ["step-000002-eval-aime.jsonl", "step-000002.jsonl"]
    with make_log() as log:
        log.start()
    assert files(folder / "earlier-2") == ["step-000001.jsonl"]
    assert not (folder / "transcripts").exists()


def test_transcripts_are_written_beside_the_run_and_a_failure_to_write_is_raised(make_log):
    def conversation():
        assert released.wait(30)
        raise OSError("the disk is full")

    released = threading.Event()
    batch = Batch([Response(row=ROW, group=0, samples=[], stopped=True, conversation=conversation)], {}, [])
    with make_log(transcripts=True) as log:
        log.start()
        log.write_transcripts(batch, 1)
        released.set()
        log.wait_for_transcripts()
        with pytest.raises(OSError, match="the disk is full"):
            log.write_transcripts(GRADED, 2)
    assert not list(log.folder.glob("transcripts/*.jsonl"))


def test_resuming_removes_a_line_cut_short_but_no_damage_before_it(make_log):
    with make_log() as log:
        (log.folder / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "lo')
        log.resume(1)
        log.write("rl", {})
        assert [line["step"] for line in read_metrics(log.folder)] == [1, 2]
        (log.folder / "metrics.jsonl").write_text('oops\n{"step": 1}\n')
        with pytest.raises(InputError, match=r"metrics\.jsonl, line 1"):
            log.resume(1)


@pytest.mark.parametrize(
    ("package", "options"), [("tensorboard", {"tensorboard": True}), ("wandb", {"wandb_project": "p"})]
)
def test_a_missing_dashboard_is_named_before_anything_is_written(make_log, monkeypatch, tmp_path, package, options):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"needs the package {package}.*megatron-rl\[{package}\]"):
        make_log(**options)
    assert not (tmp_path / "out").exists()


def test_tensorboard_shows_each_step_once_after_a_resume(make_log):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_and_resume(make_log, tensorboard=True) / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == list(enumerate([0, 1, 2, 30, 40]))
    assert b"response: good" in events.Tensors("best/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.timeout(90)
@pytest.mark.parametrize("asked", [False, True])
def test_wandb_gets_the_metrics_under_one_run_id_and_samples_only_if_asked(make_log, monkeypatch, tmp_path, asked):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, data: (logged.append((run.id, dict(data))), log(run, data)))
    try:
        folder = run_and_resume(make_log, wandb_project="sums", wandb_samples=asked, transcripts=True)
    finally:
        wandb.teardown()
    [run_id] = {run_id for run_id, _ in logged}
    losses = [(data["step"], data["loss"]) for _, data in logged if "loss" in data]
    assert losses == [(0, 0), (1, 1), (2, 2), (3, 3), (3, 30), (4, 40)]
    sent = b"".join(path.read_bytes() for path in folder.glob("wandb/offline-*/**/*") if path.is_file())
    assert (b"response: good" in sent, b"private response" in sent) == (asked, False)
    assert b"so-so" not in sent
    assert any(b"time/step" in path.read_bytes() for path in folder.glob(f"wandb/offline-*/run-{run_id}.wandb"))


def test_a_folder_takes_one_run_at_a_time(make_log):
    with make_log(), pytest.raises(InputError, match="is in use by another run"):
        make_log()
    with make_log() as log:
        log.start()


@pytest.mark.parametrize("is_source", [True, False])
def test_a_run_yaml_of_the_users_stays_as_it_is(tmp_path, is_source):
    (own := tmp_path / "run.yaml").write_text(RUN)
    for steps in (1, 2):
        config = read_config(own, [f"output_dir={tmp_path}", f"steps={steps}"])
        with closing(RunLog(config, source=own if is_source else None)) as log:
            log.start()
    assert own.read_text() == RUN
    assert [read_config(tmp_path / name).steps for name in ("earlier-1/run-1.yaml", "run-1.yaml")] == [1, 2]


def test_a_saved_config_is_left_alone_when_a_run_starts_from_it(make_log):
    saved = run_and_resume(make_log) / "run.yaml"
    text = saved.read_text()
    with closing(RunLog(read_config(saved, ["steps=9"]), source=saved)) as log:
        log.start()
    assert saved.read_text() == text


@pytest.mark.parametrize("option", ["data.path=out/model/rows.jsonl", "model.path=out/checkpoints/step-000001/hf"])
def test_an_input_inside_what_the_run_would_move_is_refused(tmp_path, monkeypatch, option):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(RUN)
    (tmp_path / "out/checkpoints/step-000001").mkdir(parents=True)
    (tmp_path / "out/checkpoints/step-000001/trainer.json").touch()
    with pytest.raises(InputError, match="would also write there"):
        RunLog(read_config(tmp_path / "run.yaml", [option]))


def test_text_reaches_the_terminal_as_text(make_log, capsys):
    with make_log() as log:
        log.say("runs/a:b:c [bold] é \x1b[2J\r\x9b\u202e\ud83d\n\tend")
    assert capsys.readouterr().out == "runs/a:b:c [bold] é \\x1b[2J\\r\\x9b\\u202e\\ud83d\n\tend\n"


def test_a_password_in_a_url_is_neither_shown_nor_saved(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(RUN + "loss: {name: 'own:Judged', urls: ['http://me:made-up@judge']}")
    config = read_config(tmp_path / "run.yaml", [f"output_dir={tmp_path / 'out'}"])
    with closing(RunLog(config)) as log:
        log.start()
        log.say(f"Warning: {config.loss['urls'][0]} answered 503")
    assert config.loss["urls"] == ["http://me:made-up@judge"]
    assert read_config(log.folder / "run.yaml").loss["urls"] == ["http://***@judge"]
    assert capsys.readouterr().out == "Warning: http://***@judge answered 503\n"


def test_a_link_to_another_disk_goes_on_taking_the_checkpoints(make_log, tmp_path):
    (tmp_path / "scratch/step-000001").mkdir(parents=True)
    (tmp_path / "scratch/step-000001/trainer.json").touch()
    with make_log() as log:
        (log.folder / "checkpoints").symlink_to("../scratch")
        log.start()
    assert [path.name for path in (log.folder / "checkpoints").iterdir()] == ["earlier-1"]
    assert (log.folder / "earlier-1/checkpoints/step-000001/trainer.json").exists()
