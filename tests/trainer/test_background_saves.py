"""The trainer's saves in the background, and its exports along the way."""

import itertools
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, WorkerError
from megatron_rl.checkpoint.folder import StagedFolder
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.checkpoints import Checkpoints
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.loop import train
from tests.support.runs import in_this_process, make_run_folder, train_here, untimed

RUN = ["reward.name=tests.support.rewards:small_numbers", "steps=3"]
BACKGROUND = "checkpoint={every: 1, keep_last: 3, background: true}"


@pytest.fixture
def _run_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    with in_this_process():
        yield


@pytest.fixture
def waits(_run_folder, monkeypatch):
    """The `wait` of each of the worker's saves."""
    found, save = [], MegatronWorker.save_checkpoint

    def record(worker, path, wait=True):
        found.append(wait)
        save(worker, path, wait=wait)

    monkeypatch.setattr(MegatronWorker, "save_checkpoint", record)
    return found


def saved_steps(folder="out/checkpoints"):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("step-*"))


def test_a_run_resumes_exactly_from_a_background_save_and_its_last_save_blocks(waits):
    whole = train_here(*RUN, BACKGROUND)
    assert (waits, saved_steps()) == ([False, False, True], [1, 2, 3])
    assert ["time/save" in line for line in whole] == [False, True, True]
    for step in (2, 3):
        shutil.rmtree(f"out/checkpoints/step-00000{step}")
    assert untimed(train_here(*RUN, BACKGROUND)) == untimed(whole)


@pytest.mark.parametrize("has_room", [True, False])
def test_by_default_the_hosts_memory_decides(waits, has_room):
    train(read_config(Path("run.yaml"), [*RUN, "steps=2", "checkpoint.every=1"]), has_room=lambda run: has_room)
    assert waits == [not has_room, True]


@pytest.mark.usefixtures("_run_folder")
def test_a_refused_snapshot_is_announced_and_costs_no_checkpoint(monkeypatch, capsys):
    save = MegatronWorker.save_checkpoint

    def refuse(worker, path, wait=True):
        if not wait:
            raise InputError("The node has too little free memory.")
        save(worker, path)

    monkeypatch.setattr(MegatronWorker, "save_checkpoint", refuse)
    train_here(*RUN, "steps=2", BACKGROUND)
    assert saved_steps() == [1, 2]
    assert "too little free memory" in capsys.readouterr().out


def test_the_time_limit_waits_for_the_save_in_progress(waits, monkeypatch):
    generate, calls = EmbeddedEngine.generate, itertools.count(1)

    def hooked(*arguments, **options):
        if next(calls) == 2:
            os.kill(os.getpid(), signal.SIGUSR1)
        return generate(*arguments, **options)

    monkeypatch.setattr(EmbeddedEngine, "generate", hooked)
    with pytest.raises(SystemExit, match="75"):
        train_here(*RUN, BACKGROUND)
    assert (waits, os.listdir("out/checkpoints")) == ([False], ["step-000001"])


@pytest.mark.usefixtures("_run_folder")
def test_an_export_has_its_steps_weights_and_one_that_a_stop_skipped_is_made_on_resuming(monkeypatch):
    train_here(*RUN, "steps=2", into="short")
    step, calls = MegatronWorker.train_step, itertools.count(1)

    def hooked(*arguments):
        if next(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(MegatronWorker, "train_step", hooked)
    train_here(*RUN, "checkpoint.hf_every=1")
    assert saved_steps("out/exports") == [1]
    shutil.copytree("out/exports/step-000001", "out/exports/step-000002")  # as if from before a crash
    train_here(*RUN, "checkpoint.hf_every=1")
    assert saved_steps("out/exports") == [1, 2]
    ours, theirs = (load_file(f"{one}/model.safetensors") for one in ("out/exports/step-000002", "short/model"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    train_here(*RUN, "steps=1")
    assert (saved_steps("out/exports"), saved_steps("out/earlier-1/exports")) == ([], [1, 2])


def test_a_write_that_fails_between_the_gradient_and_its_step_does_not_cost_the_last_step(waits, monkeypatch):
    Path("prompts.jsonl").write_text('{"prompt": "say 1", "response": "1"}\n' * 4)
    step, calls = MegatronWorker.optimizer_step, itertools.count(1)

    def hooked(*arguments):
        if next(calls) == 2:
            raise InputError("That was an earlier save with wait=False.")
        return step(*arguments)

    monkeypatch.setattr(MegatronWorker, "optimizer_step", hooked)
    with pytest.raises(InputError, match="an earlier save"):
        train_here("steps=0", "sft={steps: 3, batch_size: 2}")
    assert saved_steps() == [1]


def test_a_write_that_fails_is_tried_again_before_the_run_ends(waits, monkeypatch):
    publish, save, calls = StagedFolder.publish, MegatronWorker.save_checkpoint, itertools.count(1)

    def fail_once(*arguments):
        if next(calls) == 1:
            raise InputError("The disk was away")
        publish(*arguments)

    def save_and_let_the_write_end(*arguments, **options):
        save(*arguments, **options)
        for thread in threading.enumerate():
            if thread.name == "checkpoint":
                thread.join()

    monkeypatch.setattr(StagedFolder, "publish", fail_once)
    monkeypatch.setattr(MegatronWorker, "save_checkpoint", save_and_let_the_write_end)
    with pytest.raises(InputError, match="The disk was away"):
        train_here(*RUN, BACKGROUND)
    assert (waits, os.listdir("out/checkpoints")) == ([False, True], ["step-000001"])


class Writer:
    """A worker whose part appears when the test says so."""

    def __init__(self, error=None):
        self.error = error

    def save_checkpoint(self, path, wait=True):
        self.path = path

    def finish(self):
        (hidden := self.path.with_name(".part")).mkdir()
        (hidden / "data").write_text("whole")
        hidden.rename(self.path)

    def wait_for_checkpoint(self):
        if self.error:
            raise self.error


def test_a_checkpoint_appears_by_itself_once_every_part_has_and_only_then_replaces_the_last(tmp_path):
    checkpoints, workers, state = Checkpoints(tmp_path, keep_last=1), {"actor": Writer(), "critic": Writer()}, [1]
    for step in (1, 2):
        checkpoints.save(step, workers, state, wait=False)
        state.append(0)
        workers["actor"].finish()
        assert (checkpoints.is_saving(), saved_steps(tmp_path)) == (True, [1][: step - 1])
        workers["critic"].finish()
        while checkpoints.is_saving():
            time.sleep(0.01)
        assert saved_steps(tmp_path) == [step]
    assert checkpoints.latest().state == [1, 0]


def test_a_part_that_fails_is_raised_and_leaves_the_last_checkpoint(tmp_path):
    checkpoints, actor = Checkpoints(tmp_path, keep_last=1), Writer(WorkerError("rank 0 has died"))
    checkpoints.save(1, {"actor": actor}, {}, wait=False)
    actor.finish()
    checkpoints.wait()  # the rank was lost too late to matter
    checkpoints.save(2, {"actor": actor}, {}, wait=False)
    with pytest.raises(WorkerError, match="has died"):
        checkpoints.save(3, {"actor": actor}, {})
    assert os.listdir(tmp_path) == ["step-000001"]
