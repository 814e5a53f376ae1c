"""A save that fails costs no earlier checkpoint, and a checkpoint that does not fit changes no weight."""

import errno
import json
import os
import pickle
import resource
import shutil
import signal
import threading
import zlib
from fractions import Fraction
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from megatron_rl import InputError, MegatronWorker, WorkerError
from megatron_rl.checkpoint import folder as staged
from megatron_rl.errors import DamagedError
from megatron_rl.losses import GRPOLoss
from megatron_rl.trainer.checkpoints import Checkpoints
from tests.support.models import make_samples, save_model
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
            with pytest.raises(DamagedError, match=r"__1_0.distcp is damaged: {'bytes': 100,"):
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
                staged.index_of = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)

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
        (tmp_path / ".saved.partial-notes").mkdir()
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
    assert sorted(os.listdir(tmp_path)) == [".saved.partial-notes", "saved"]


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
    ("manifest.json", os.remove, "manifest.json is damaged: No such file"),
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
            with pytest.raises(InputError, match=message) as raised:
                worker.load_checkpoint(tmp_path / str(number))
            assert isinstance(raised.value, DamagedError) == ("is damaged" in message)
        for other in (tmp_path, tmp_path / "nowhere"):
            with pytest.raises(InputError, match="is not a checkpoint") as raised:
                worker.load_checkpoint(other)
            assert raised.type is InputError
        torch.testing.assert_close((weights(worker), worker.weight_version), (before, 1), rtol=0, atol=0)

        with mock.patch.object(dcp.FileSystemReader, "read_data", side_effect=OSError("stale handle")):  # noqa: SIM117
            with pytest.raises(WorkerError, match="stale handle"):
                worker.load_checkpoint(tmp_path / "good")
        with pytest.raises(WorkerError, match="weights cannot be trusted"):
            worker.compute_logps(SAMPLES)


def failing_to_open(name, code, after):
    """Let the file be opened `after` times, and no more."""
    real, opened = Path.open, []

    def open_or_fail(file, *args, **kwargs):
        opened.append(file.name)
        if file.name == name and opened.count(name) > after:
            raise OSError(code, os.strerror(code), str(file))
        return real(file, *args, **kwargs)

    return mock.patch.object(Path, "open", open_or_fail)


def test_what_one_rank_cannot_read_or_see_is_not_damage(tiny, tmp_path):
    options = config(tiny("llama", num_hidden_layers=1), optimizer={"lr": 0.01}, parallel={"cp": 2})
    faults = [(0, "manifest.json", errno.EACCES, 0), (1, "manifest.json", errno.EIO, 0)]
    faults += [(1, "__0_0.distcp", errno.ESTALE, 0), (0, "__1_0.distcp", errno.EIO, 0)]
    faults += [(1, ".metadata", errno.EIO, 0), (1, "worker.json", errno.EIO, 1), (0, "common.pt", errno.EIO, 0)]

    def run():
        with MegatronWorker(options) as worker:
            worker.save_checkpoint(tmp_path / "saved", user_state=7)
            for rank, name, code, after in faults:
                with (
                    failing_to_open(name if rank == dist.get_rank() else None, code, after),
                    pytest.raises(InputError, match=f"rank {rank}: .*cannot be read.*{os.strerror(code)}") as raised,
                ):
                    worker.load_checkpoint(tmp_path / "saved")
                assert raised.type is InputError
            own = shutil.copytree(tmp_path / "saved", tmp_path / str(dist.get_rank()))
            (own / f"__{1 - dist.get_rank()}_0.distcp").unlink()
            with pytest.raises(InputError, match="see different files") as raised:
                worker.load_checkpoint(own)
            assert raised.type is InputError
            return worker.load_checkpoint(tmp_path / "saved")

    assert on_ranks(2, run) == [7, 7]


YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("llama", {"rope_parameters": YARN}),
        ("llama", {"rms_norm_eps": 1e-3}),
        ("llama", {"head_dim": 4, "num_attention_heads": 8, "num_key_value_heads": 4}),
        ("moe", {"num_experts_per_tok": 3}),
        ("moe", {"norm_topk_prob": False}),
        ("granite", {"attention_multiplier": 0.3}),
        ("deepseek", {"routed_scaling_factor": 1.0}),
        ("deepseek", {"rope_interleave": False}),
    ],
    ids=str,
)
def test_a_config_under_which_the_weights_mean_something_else_is_refused(tiny, tmp_path, name, changes):
    folder = shutil.copytree(tiny(name, num_hidden_layers=2), tmp_path / "model")
    options = json.loads((folder / "config.json").read_text())
    with MegatronWorker(config(folder)) as worker:
        worker.save_checkpoint(tmp_path / "saved")
    (folder / "config.json").write_text(json.dumps(options | changes))
    with MegatronWorker(config(folder)) as worker, pytest.raises(InputError, match=f"with {next(iter(changes))}="):
        worker.load_checkpoint(tmp_path / "saved")


def test_a_config_that_differs_only_in_spelling_and_idle_options_is_accepted(tiny, tmp_path):
    folder = Path(save_model(tmp_path / "model", "llama", num_hidden_layers=1, rope_parameters=YARN))
    options = json.loads((folder / "config.json").read_text())
    with MegatronWorker(config(folder)) as worker:
        worker.save_checkpoint(tmp_path / "saved", user_state=7)
    del options["rope_parameters"]
    options["rope_scaling"] = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    idle = {"rope_theta": 1000000, "eos_token_id": [1, 2], "use_cache": False, "max_position_embeddings": 512}
    (folder / "config.json").write_text(json.dumps(options | idle))
    with MegatronWorker(config(folder)) as worker:
        assert worker.load_checkpoint(tmp_path / "saved") == 7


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
