"""Buckets as a server would get them, without one."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megatron_rl import MegatronWorker
from megatron_rl.rollout.served_model import ServedModel
from megatron_rl.weights.bucket import Layout
from megatron_rl.weights.exchange import Exchange
from tests.support.models import MODELS
from tests.support.ranks import on_ranks
from tests.support.workers import config


def read_late(worker, lane, receivers, limit):
    """Copy each bucket only when the next has been made, which is the latest that a transport may."""
    exchange = Exchange(worker._state.outputs._whole, worker._state.policy.converter, lane, receivers, limit)
    sizes, copies, previous = [], [], None

    def allocate(size):
        sizes.append(size)
        return torch.empty(size, dtype=torch.uint8)

    def copy(bucket):
        return [] if bucket is None else [bucket.layout.views(bucket.buffer.clone())]

    for bucket in exchange.buckets(allocate):
        copies, previous = copies + copy(previous), bucket
    return copies + copy(previous), sizes


def joined(buckets):
    assert all(buckets)
    tensors = {name: tensor for bucket in buckets for name, tensor in bucket.items()}
    assert len(tensors) == sum(map(len, buckets))
    return tensors


@pytest.mark.parametrize("name", ["llama3-tied", "qwen2", "mixtral", "qwen2-moe", "granite", "glm", "deepseek"])
def test_a_late_reader_gets_each_tensor_once_from_two_buffers(tiny, name):
    with MegatronWorker(config(tiny(name))) as worker:
        buckets, sizes = read_late(worker, [0], [0], 100)
    torch.testing.assert_close(joined(buckets), load_file(f"{tiny(name)}/model.safetensors"), rtol=0, atol=0)
    assert len(sizes) == 2
    for bucket in buckets:
        for key in filter(lambda key: "q_a_proj" in key, bucket):
            assert key.replace("q_a_proj", "kv_a_proj_with_mqa") in bucket


@pytest.mark.parametrize("name", MODELS)
def test_the_shapes_that_a_server_is_expected_to_take_are_the_checkpoints(tiny, name):
    stored = load_file(f"{tiny(name)}/model.safetensors")
    assert ServedModel([], tiny(name)).shapes == {key: tuple(tensor.shape) for key, tensor in stored.items()}


def test_stages_and_whole_worlds_bring_the_checkpoint_with_one_batch_of_messages_a_bucket(tiny):
    path = tiny("moe-tied")
    options = config(path, parallel={"tp": 2, "pp": 2, "ep": 2})

    def run():
        batches, send = [], dist.batch_isend_irecv
        dist.batch_isend_irecv = lambda messages: batches.append(messages) or send(messages)
        with MegatronWorker(options) as worker:
            stage = [info.rank for info in worker.get_parallel_info() if info.pp_rank == worker.parallel_info.pp_rank]
            by_stage = read_late(worker, stage, stage, 30_000)[0]
            return by_stage, len(batches), read_late(worker, range(4), [1], 30_000)[0]

    results, stored = on_ranks(4, run), load_file(f"{path}/model.safetensors")
    for first, second in ((0, 2), (1, 3)):
        torch.testing.assert_close(joined(results[first][0] + results[second][0]), stored, rtol=0, atol=0)
    assert all(batches == len(buckets) < len(joined(buckets)) / 5 for buckets, batches, _ in results)
    torch.testing.assert_close(joined(results[1][2]), stored, rtol=0, atol=0)
    assert [bool(whole) for *_, whole in results] == [False, True, False, False]


def test_tensors_of_mixed_types_each_start_on_their_own_boundary():
    layout = Layout({"a": ((3,), torch.bfloat16), "b": ((2,), torch.float32), "c": ((1,), torch.bfloat16)})
    assert [(entry.name, entry.start, entry.end) for entry in layout.entries] == [
        ("b", 0, 8),
        ("a", 8, 14),
        ("c", 14, 16),
    ]
