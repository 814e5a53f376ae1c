"""On SIGUSR1 a run drops what it can do again, saves, and asks to be requeued only if that gets it further."""

import itertools
import os
import signal
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from megatron_rl import InputError, MegatronWorker, WorkerError
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.evaluation import Evaluation
from megatron_rl.trainer.log import RunLog
from tests.support.runs import in_this_process, make_run_folder, read_metrics, train_here, untimed

RUN = ["reward.name=tests.support.rewards:small_numbers", "steps=3"]
RESUMING = [*RUN, "checkpoint={}"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    with in_this_process():
        yield


def time_limit_in(monkeypatch, owner, name, call, *, hang=False):
    """Send the signal at the start of that call of the method. With `hang`, the call would then never end."""
    original, calls = getattr(owner, name), itertools.count(1)

    def hooked(*arguments, **options):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(600 * hang)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, hooked)


def status_of(*options):
    with pytest.raises(SystemExit) as caught:
        train_here(*options)
    return caught.value.code


def saved_steps():
    return sorted(int(path.name[5:]) for path in Path("out/checkpoints").glob("step-*"))


@pytest.mark.parametrize(
    ("owner", "name", "call", "hang"),
    [(EmbeddedEngine, "generate", 3, True), (MegatronWorker, "train_step", 2, False), (RunLog, "write", 2, False)],
    ids=["rollout", "update", "logging"],
)
def test_the_next_job_goes_on_with_every_step_once(monkeypatch, owner, name, call, hang):
    whole, handler = train_here(*RUN, into="whole"), signal.getsignal(signal.SIGUSR1)
    time_limit_in(monkeypatch, owner, name, call, hang=hang)
    assert status_of(*RESUMING) == 75
    assert (saved_steps(), len(read_metrics(Path("out"))), signal.getsignal(signal.SIGUSR1)) == ([2], 2, handler)
    assert untimed(train_here(*RESUMING)) == untimed(whole)


def test_a_last_evaluation_is_dropped_and_left_to_the_next_job(monkeypatch):
    Path("held_out.jsonl").write_text('{"prompt": "say 9"}')
    time_limit_in(monkeypatch, Evaluation, "run", 2, hang=True)
    assert status_of(*RESUMING, "eval.data.path=held_out.jsonl") == 75
    lines = train_here(*RESUMING, "eval.data.path=held_out.jsonl")
    assert [line["step"] for line in lines if line["phase"] == "rl"] == [1, 2, 3]
    assert [line["step"] for line in lines if "eval/reward/mean" in line] == [0, 3]


def test_a_job_that_got_no_further_is_not_requeued(monkeypatch, capsys):
    train_here(*RESUMING, "steps=1")
    time_limit_in(monkeypatch, EmbeddedEngine, "generate", 1, hang=True)
    assert status_of(*RESUMING) == 1
    assert "before a step could be saved" in capsys.readouterr().out


def test_a_job_whose_last_save_failed_is_not_requeued(monkeypatch):
    save, calls = MegatronWorker.save_checkpoint, itertools.count(1)
    fail = Mock(side_effect=InputError("the disk is full"))
    monkeypatch.setattr(
        MegatronWorker, "save_checkpoint", lambda *call, **more: (fail if next(calls) > 1 else save)(*call, **more)
    )
    time_limit_in(monkeypatch, EmbeddedEngine, "generate", 4, hang=True)
    assert (status_of(*RUN, "steps=4", "checkpoint.every=2"), saved_steps()) == (1, [2])


def test_a_rank_that_died_unnoticed_during_the_last_rollout_does_not_keep_the_job_from_being_requeued(monkeypatch):
    def die(worker):
        monkeypatch.setattr(MegatronWorker, "_check_open", Mock(side_effect=WorkerError("its process died.")))
        worker._check_open()

    monkeypatch.setattr(MegatronWorker, "reload_to_gpu", die)
    time_limit_in(monkeypatch, EmbeddedEngine, "generate", 4, hang=True)
    assert (status_of(*RUN, "steps=4", "checkpoint.every=2"), saved_steps()) == (75, [2])


def test_short_jobs_keep_no_more_checkpoints_than_a_long_one(monkeypatch):
    for step in (1, 2):
        time_limit_in(monkeypatch, EmbeddedEngine, "generate", 2, hang=True)
        assert (status_of(*RUN, "checkpoint.keep_last=1"), saved_steps()) == (75, [step])


def test_a_run_that_would_start_from_scratch_is_not_requeued(monkeypatch):
    time_limit_in(monkeypatch, MegatronWorker, "train_step", 1)
    assert (status_of(*RUN), saved_steps()) == (128 + signal.SIGUSR1, [1])


def test_a_run_in_its_last_step_finishes(monkeypatch):
    time_limit_in(monkeypatch, MegatronWorker, "train_step", 3)
    assert len(train_here(*RESUMING)) == 3
    assert Path("out/model/config.json").exists()
