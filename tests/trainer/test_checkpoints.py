import errno
import json
import math
import os
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from megatron_rl import InputError
from megatron_rl.trainer.checkpoints import Checkpoints


class Worker:
    def __init__(self, text="weights"):
        self.text = text

    def save_checkpoint(self, path):
        path.mkdir()
        (path / "tensors").write_text(self.text)

    def load_checkpoint(self, path):
        self.text = (path / "tensors").read_text()


class WorkerOnAFullDisk:
    def save_checkpoint(self, path):
        raise OSError(28, "No space left on device")


def steps(folder):
    return [int(name.removeprefix("step-")) for name in sorted(os.listdir(folder))]


@pytest.mark.parametrize(("best", "step"), [("max", 2), ("min", 3)])
def test_the_last_and_the_best_stay_across_restarts(tmp_path, best, step):
    assert Checkpoints(tmp_path / "absent").latest() is None
    for number, score in enumerate([math.nan, 0.5, 0.9, 0.0, 0.9, None, 0.2]):
        Checkpoints(tmp_path, best=best).save(number, {"actor": Worker()}, {"row": number}, score=score)
    checkpoints = Checkpoints(tmp_path, best=best)
    assert steps(tmp_path) == [step, 5, 6]
    assert (checkpoints.best().step, checkpoints.latest().state) == (step, {"row": 6})


def test_the_workers_are_saved_together_or_not_at_all(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep_last=1)
    checkpoints.save(1, {"actor": Worker("a"), "critic": Worker("c")}, None)
    with pytest.raises(InputError, match="No space left"):
        checkpoints.save(2, {"actor": Worker("later"), "critic": WorkerOnAFullDisk()}, None)
    assert steps(tmp_path) == [1]
    workers = {"actor": Worker(), "critic": Worker()}
    checkpoints.latest().load(workers)
    assert [worker.text for worker in workers.values()] == ["a", "c"]
    with pytest.raises(InputError, match=r"holds the workers \['actor', 'critic'\]"):
        checkpoints.latest().load({"actor": Worker()})


@pytest.mark.parametrize("name", ["actor/tensors", "trainer.json"])
def test_a_truncated_checkpoint_is_passed_over_and_does_not_count_as_kept(tmp_path, name):
    checkpoints = Checkpoints(tmp_path)
    paths = [checkpoints.save(step, {"actor": Worker()}, step) for step in (1, 3)]
    os.truncate(paths[1] / name, 3)
    with pytest.warns(UserWarning, match="step-000003 is damaged.*Going back to .*step-000001"):
        assert checkpoints.latest().state == 1
    checkpoints.save(2, {"actor": Worker()}, 2)
    assert steps(tmp_path) == [1, 2, 3]
    checkpoints.save(3, {"actor": Worker()}, "again")
    assert checkpoints.latest().state == "again"
    assert len(list(tmp_path.glob("damaged-step-000003-*"))) == 1
    for path in tmp_path.glob("step-*"):
        os.truncate(path / name, 3)
    with pytest.raises(InputError, match="No checkpoint is whole"):
        checkpoints.latest()


def test_bad_input_is_refused_and_leaves_nothing(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    record = checkpoints.save(5, {}, None) / "trainer.json"
    for arguments, message in (
        ((5, {}, None), "must be at least 6"),
        ((6, {"../actor": Worker()}, None), "must be an identifier"),
        ((6, {"actor": Mock()}, None), "shared file system"),  # its files do not appear here
        ((6, {}, {1: 2}), "JSON would change"),
        ((6, {}, {1}), "cannot be written as JSON"),
    ):
        with pytest.raises(InputError, match=message):
            checkpoints.save(*arguments)
    assert steps(tmp_path) == [5]
    with pytest.raises(InputError, match="keep_last=0"):
        Checkpoints(tmp_path, keep_last=0)
    record.write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match=r"has format 2.*Upgrade"):
        checkpoints.latest()


def test_only_scores_of_one_setting_are_compared(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep_last=1)
    for step, (score, setting) in enumerate([(0.8, "easy"), (0.9, "easy"), (0.3, "hard"), (0.2, "hard"), (None, None)]):
        checkpoints.save(step, {}, None, score=score, setting=setting)
    assert (steps(tmp_path), checkpoints.best().step) == ([1, 2, 4], 2)


@pytest.mark.parametrize("name", ["notes.txt", "actor/exported.safetensors"])
def test_a_checkpoint_with_a_file_of_the_users_is_not_removed(tmp_path, name):
    checkpoints = Checkpoints(tmp_path, keep_last=1)
    (checkpoints.save(1, {"actor": Worker()}, None) / name).touch()
    (checkpoints.save(2, {"actor": Worker()}, None) / ".DS_Store").touch()
    checkpoints.save(3, {"actor": Worker()}, None)
    assert steps(tmp_path) == [1, 3]


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.ESTALE])
def test_a_read_error_is_not_damage(tmp_path, monkeypatch, number):
    checkpoints, read, error = Checkpoints(tmp_path), Path.read_bytes, OSError(number, os.strerror(number))
    for step in (1, 2):
        checkpoints.save(step, {"actor": Worker()}, None)
    with pytest.raises(InputError, match=error.strerror):
        checkpoints.load_latest({"actor": Mock(**{"load_checkpoint.side_effect": InputError(error.strerror)})})
    with patch("os.listdir", side_effect=error), pytest.raises(InputError, match=error.strerror):
        checkpoints.latest()
    monkeypatch.setattr(Path, "read_bytes", lambda p: Mock(side_effect=error)() if "02" in p.parent.name else read(p))
    with pytest.raises(InputError, match=f"step-000002 cannot be read just now.*{error.strerror}"):
        checkpoints.latest()
    for step in (3, 4):  # a run that is under way can still save
        checkpoints.save(step, {"actor": Worker()}, None)
    assert (steps(tmp_path), checkpoints.latest().step) == ([2, 3, 4], 4)
