"""A save that fails costs no earlier checkpoint, and a checkpoint that does not fit changes no weight."""

import json
import os
import pickle
import resource
import shutil
import signal
import threading
import zlib
from fractions import Fraction
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from megatron_rl import InputError, MegatronWorker, WorkerError
from megatron_rl.losses import GRPOLoss
from megatron_rl.trainer.checkpoints import Checkpoints
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights

SAMPLES = make_samples()[:3]
LORA = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "down_proj"]}


def build(tiny, seed=0, name="llama", **sections):
    return MegatronWorker(config(tiny(name, num_hidden_layers=1, seed=seed), **{"optimizer": {"lr": 0.01}} | sections))


def test_one_ranks_full_disk_or_bad_file_is_an_error_on_all_and_loses_nothing(tiny, tmp_path):
    options = config(tiny("llama", num_hidden_layers=1), optimizer={"lr": 0.01}, parallel={"cp": 2})

    def run():
        with MegatronWorker(options) as worker:
            threads = threading.active_count()
            worker.save_checkpoint(tmp_path / "first")
            first = weights(worker)
            worker.train_step(SAMPLES, GRPOLoss())
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            for rank, room in ((1, 5000), (0, 5000), (0, 0)):  # in the tensors' files, and before them
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]) if dist.get_rank() == rank else limits)
                with pytest.raises(
                    InputError, match=rf"(?=.*rank {rank}).*second could not be written.*File too large"
                ):
                    worker.save_checkpoint(tmp_path / "second")
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                assert dist.get_rank() or os.listdir(tmp_path) == ["first"]
            worker.save_checkpoint(tmp_path / "second")
            if dist.get_rank() == 0:
                os.truncate(tmp_path / "second" / "__1_0.distcp", 100)
            with pytest.raises(InputError, match=r"__1_0.distcp is damaged: {'bytes': 100,"):
                worker.load_checkpoint(tmp_path / "second")
            worker.load_checkpoint(tmp_path / "first")
            torch.testing.assert_close(weights(worker), first, rtol=0, atol=0)
            assert (psutil.Process().children(), threading.active_count()) == ([], threads)

    on_ranks(2, run)
    assert sorted(file.name for file in (tmp_path / "first").glob("*.distcp")) == ["__0_0.distcp", "__1_0.distcp"]


def test_a_kill_in_mid_save_leaves_the_earlier_checkpoint_as_the_latest(tiny, tmp_path):
    options = config(tiny("llama", num_hidden_layers=1), optimizer={"lr": 0.01})
    checkpoints = Checkpoints(tmp_path, keep_last=1)

    def run():
        with MegatronWorker(options) as worker:
            for step in (1, 2):
                worker.train_step(SAMPLES, GRPOLoss())
                checkpoints.save(step, {"actor": worker}, {"row": step})
                dcp.FileSystemWriter.finish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(EOFError):
        on_ranks(1, run)
    assert list(tmp_path.glob(".partial-*/.actor.partial-*/__0_0.distcp"))
    with MegatronWorker(options) as worker:
        saved = checkpoints.latest()
        saved.load({"actor": worker})
        assert (saved.step, saved.state, worker.weight_version) == (1, {"row": 1}, 1)
        checkpoints.save(2, {"actor": worker}, {})
    assert os.listdir(tmp_path) == ["step-000002"]


def test_a_save_that_would_lose_something_is_refused(tiny, tmp_path):
    with build(tiny) as worker:
        (tmp_path / ".saved.partial-0").mkdir()
        worker.save_checkpoint(tmp_path / "saved", user_state=1)
        with pytest.raises(InputError, match="already exists"):
            worker.save_checkpoint(tmp_path / "saved", user_state=2)
        with pytest.raises(InputError, match="user_state may hold only"):
            worker.save_checkpoint(tmp_path / "other", user_state=Fraction(1, 2))
        stream = worker.export_weights(bucket_bytes=1)
        assert worker.load_checkpoint(tmp_path / "saved") == 1
        with pytest.raises(InputError, match="in the middle of an export"):
            next(stream)
        worker.forward_backward(SAMPLES, GRPOLoss())
        for call, name in ((worker.save_checkpoint, "other"), (worker.load_checkpoint, "saved")):
            with pytest.raises(InputError, match="Call optimizer_step first"):
                call(tmp_path / name)
    assert os.listdir(tmp_path) == ["saved"]


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def replace_with_its_checksum(file, content):
    file.write_bytes(content)
    manifest = json.loads(file.with_name("manifest.json").read_text())
    manifest["files"][file.name] = {"bytes": len(content), "crc32": zlib.crc32(content)}
    file.with_name("manifest.json").write_text(json.dumps(manifest))


def store_an_object(file):
    torch.save({"user_state": Fraction(1, 2)}, file)
    replace_with_its_checksum(file, file.read_bytes())


DAMAGE = [
    *((name, flip_a_bit, f"{name} is damaged") for name in ("__0_0.distcp", ".metadata", "worker.json", "common.pt")),
    ("__0_0.distcp", os.remove, "is damaged: No such file"),
    ("manifest.json", os.remove, "is not a checkpoint"),
    ("manifest.json", lambda file: os.truncate(file, 30), "manifest.json is damaged"),
    ("manifest.json", lambda file: file.write_text('{"format": 2}'), "has format 2.*Upgrade"),
    ("common.pt", store_an_object, "without running code"),
    (".metadata", lambda file: replace_with_its_checksum(file, pickle.dumps(Fraction(1))), "names fractions.Fraction"),
]


def test_a_damaged_checkpoint_changes_nothing_and_a_read_that_fails_ends_the_worker(tiny, tmp_path):
    with build(tiny) as worker:
        worker.save_checkpoint(tmp_path / "good")
        worker.train_step(SAMPLES, GRPOLoss())
        before = weights(worker)
        for number, (name, damage, message) in enumerate(DAMAGE):
            damage(shutil.copytree(tmp_path / "good", tmp_path / str(number)) / name)
            with pytest.raises(InputError, match=message):
                worker.load_checkpoint(tmp_path / str(number))
        torch.testing.assert_close((weights(worker), worker.weight_version), (before, 1), rtol=0, atol=0)

        with mock.patch.object(dcp.FileSystemReader, "read_data", side_effect=OSError("stale handle")):  # noqa: SIM117
            with pytest.raises(WorkerError, match="stale handle"):
                worker.load_checkpoint(tmp_path / "good")
        with pytest.raises(WorkerError, match="weights cannot be trusted"):
            worker.compute_logps(SAMPLES)


def test_a_worker_with_other_settings_refuses_the_checkpoint(tiny, tmp_path):
    with build(tiny, lora=LORA) as worker:
        worker.train_step(SAMPLES, GRPOLoss())
        worker.save_checkpoint(tmp_path)
    for changes, message in (
        ({"seed": 1}, "starting_weights=.*model.path must hold"),
        ({"name": "qwen3"}, "model_type='llama', but this worker has 'qwen3'"),
        ({"model": {"dtype": "bfloat16"}}, "model.dtype='float32'"),
        ({"optimizer": {"name": "sgd"}}, "optimizer.name='adamw'"),
        ({"lora": None}, "lora=True"),
        ({"lora": LORA | {"r": 4}}, "lora.r=8, but this worker has 4"),
        ({"lora": LORA | {"lora_alpha": 8}}, "lora.lora_alpha=16, but this worker has 8"),
        ({"lora": LORA | {"use_rslora": True}}, "'scale': 2.0"),
        ({"lora": LORA | {"target_modules": ["q_proj"]}}, "linear_fc2=.*but this worker has None"),
    ):
        with build(tiny, **{"lora": LORA} | changes) as worker:
            before = weights(worker)
            with pytest.raises(InputError, match=message):
                worker.load_checkpoint(tmp_path)
            torch.testing.assert_close(weights(worker), before, rtol=0, atol=0)
