"""Several ranks write `save_hf`'s files, and the folder is the one that a single rank writes."""

import json
import os
import resource
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker
from megatron_rl.step import outputs
from megatron_rl.weights import hf_folder, hf_shards
from tests.support.ranks import on_ranks
from tests.support.workers import config

SHARD_BYTES = 12_000


def small_shards():
    return mock.patch.object(outputs, "write_hf_folder", partial(hf_folder.write_hf_folder, shard_bytes=SHARD_BYTES))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != ".megatron-rl-model.json"}


def files_written(worker, folder):
    with mock.patch.object(hf_shards, "save_file", wraps=hf_shards.save_file) as spy:
        worker.save_hf(folder)
    return [int(call.args[1].name) for call in spy.call_args_list]


def test_the_ranks_that_see_the_folder_share_its_files_and_fail_together(tiny, tmp_path):
    source = tiny("moe")
    options = config(source, parallel={"dp": 2, "ep": 2})

    def run():
        rank = dist.get_rank()
        with MegatronWorker(options) as worker, small_shards(), mock.patch.object(outputs, "BUCKET_BYTES", 20_000):
            shared = files_written(worker, tmp_path / "shared")
            apart = files_written(worker, tmp_path / f"node-{rank}")
            before, limits = contents(tmp_path / "shared"), resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if rank else limits)
            with pytest.raises(InputError, match=r"rank 1: The model could not be written.*File too large"):
                worker.save_hf(tmp_path / "shared")
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

            def unsteady(buckets):
                return (dict(sorted(bucket.items(), reverse=bool(rank))) for bucket in buckets)

            family = worker._training.models.policy.family
            with mock.patch.object(family, "as_saved", unsteady), pytest.raises(InputError, match="in the same order"):
                worker.save_hf(tmp_path / "shared")
            dist.barrier()
            assert contents(tmp_path / "shared") == before
            return shared, apart

    (first, alone), (second, idle) = on_ranks(2, run, deadline=120)
    assert len(alone) > 4
    assert (first, second, idle) == (alone[::2], alone[1::2], [])
    assert not os.path.exists(tmp_path / "node-1")
    assert contents(tmp_path / "shared") == contents(tmp_path / "node-0")

    index = json.loads((tmp_path / "shared" / "model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in (tmp_path / "shared").glob("*.safetensors")}
    stored = load_file(f"{source}/model.safetensors")
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    assert index["metadata"] == {"total_size": sum(tensor.nbytes for tensor in stored.values())}
    found = {name: shards[file][name] for name, file in index["weight_map"].items()}
    torch.testing.assert_close(found, stored, rtol=0, atol=0)
    assert all(len(one) == 1 or sum(each.nbytes for each in one.values()) <= SHARD_BYTES for one in shards.values())
