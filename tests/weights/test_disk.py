"""The disk transport shares its folder with no other run, and deletes only what it has written."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch

from megatron_rl import InputError
from megatron_rl.weights.bucket import Bucket, Layout
from megatron_rl.weights.transports.disk import Disk
from megatron_rl.weights.update import Request, SyncOptions
from tests.support.ranks import on_ranks


def write(transport, root, model):
    """Run one update for no server, and return the folder that it made."""
    options, before = SyncOptions(folder=root), set(root.glob("megatron_rl-*"))
    request = Request(servers=[], options=options, model_folder=model)
    transport.check(request)
    transport.senders([], [0])
    transport.begin([], request)
    transport.send([], Bucket(Layout({"weight": ((4,), torch.uint8)}), torch.zeros(4, dtype=torch.uint8)))()
    transport.end([])
    [made] = set(root.glob("megatron_rl-*")) - before
    return made


def disk():
    return closing(Disk(torch.device("cpu")))


def test_only_its_own_earlier_weights_are_deleted(tiny, tmp_path):
    model = Path(tiny("llama"))
    unmarked = shutil.copytree(model, tmp_path / "megatron_rl-weights-0123456789ab")

    def run():
        with disk() as transport:
            first = write(transport, tmp_path, model)
            copy = shutil.copytree(first, tmp_path / "megatron_rl-weights-best")
            (first / "notes.txt").write_text("mine")
            served = write(transport, tmp_path, model)
        with disk() as resumed:
            write(resumed, tmp_path, served)
        with disk() as resumed:
            return first, copy, served, write(resumed, tmp_path, served)

    [(first, copy, served, last)] = on_ranks(1, run, deadline=100)
    assert set(tmp_path.glob("megatron_rl-*")) == {unmarked, first, copy, served, last}
    assert [file.name for file in first.iterdir()] == ["notes.txt"]
    assert all(list(folder.glob("*.safetensors")) for folder in (unmarked, copy, served, last))


def test_a_second_run_is_refused_on_every_rank_until_the_first_has_closed(tmp_path):
    options = SyncOptions(folder=tmp_path)
    request = Request(servers=[], options=options, model_folder=tmp_path)

    def run():
        with disk() as second:
            with disk() as first:
                first.check(request)
                with pytest.raises(InputError) as refusal:
                    second.check(request)
            second.check(request)
        return str(refusal.value)

    assert all(f"folder={tmp_path} is in use by another run" in said for said in on_ranks(2, run, deadline=100))
