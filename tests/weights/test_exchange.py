"""Buckets as a server would get them, without one."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megatron_rl import MegatronWorker
from megatron_rl.rollout.sglang.served_model import ServedModel
from megatron_rl.weights.bucket import Layout
from megatron_rl.weights.exchange import Sources
from megatron_rl.weights.source import Delivery
from tests.support.models import MODELS
from tests.support.ranks import on_ranks
from tests.support.servers import sharded_source
from tests.support.workers import config


def read_late(worker, lane, receivers, limit):
    """Copy each bucket only when the next has been made, which is the latest that a transport may."""
    source, delivery = sharded_source(worker), Delivery(tuple(lane), tuple(receivers), limit)
    sizes, copies, previous = [], [], None

    def allocate(size):
        sizes.append(size)
        return torch.empty(size, dtype=torch.uint8)

    def copy(bucket):
        return [bucket.layout.views(bucket.buffer.clone())] if bucket and bucket.layout.entries else []

    for bucket in source.buckets(delivery, allocate, again=False):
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


def test_a_node_gets_what_it_lacks_over_the_network_once_and_passes_it_on(tiny):
    path = tiny("moe")
    options = config(path, parallel={"pp": 2, "dp": 2, "ep": 2})

    def run():
        rank, imported, send = dist.get_rank(), [], dist.batch_isend_irecv

        def count(messages):
            imported.extend(len(one.tensor) for one in messages if one.op is dist.irecv and one.peer // 2 != rank // 2)
            return send(messages)

        with (
            MegatronWorker(options) as worker,
            mock.patch("socket.gethostname", return_value=f"node{rank // 2}"),
            mock.patch.object(dist, "batch_isend_irecv", count),
        ):
            return read_late(worker, range(4), range(4), 30_000)[0], sum(imported)

    (buckets, imported), stored = zip(*on_ranks(4, run), strict=True), load_file(f"{path}/model.safetensors")
    for own in buckets:
        torch.testing.assert_close(joined(own), stored, rtol=0, atol=0)
    assert sum(imported) == sum(tensor.nbytes for tensor in stored.values())  # each node has one of the two stages
    assert all(imported)


def test_an_export_to_every_node_has_each_byte_sent_once(tiny):
    path = tiny("moe")
    options = config(path, parallel={"pp": 2, "dp": 2, "ep": 2})

    def run():
        rank, sent, send, broadcast = dist.get_rank(), [], dist.batch_isend_irecv, dist.broadcast

        def count_sends(messages):
            sent.extend(one.tensor.nbytes for one in messages if one.op is dist.isend)
            return send(messages)

        def count_broadcast(message, source):
            sent.append(message.nbytes * (source == rank))
            return broadcast(message, source)

        with (
            MegatronWorker(options) as worker,
            mock.patch("socket.gethostname", return_value=f"node{rank}"),
            mock.patch.multiple(dist, batch_isend_irecv=count_sends, broadcast=count_broadcast),
        ):
            return list(worker.export_weights(bucket_bytes=30_000)), sum(sent)

    (buckets, sent), stored = zip(*on_ranks(4, run), strict=True), load_file(f"{path}/model.safetensors")
    for own in buckets:
        torch.testing.assert_close(joined(own), stored, rtol=0, atol=0)
    assert sum(sent) == sum(tensor.nbytes for tensor in stored.values())


NODES = [f"node{rank // 8}" for rank in range(64)]


@pytest.mark.parametrize("receivers", [range(0, 64, 4), range(64)], ids=["one-a-server", "every-rank"])
def test_no_receiver_of_the_64_gpu_moe_takes_weights_over_the_network(receivers):
    """At tp=4, dp=16 and ep=8, every eighth rank has the same experts, and every fourth the same other weights."""
    sources, sent = Sources(receivers, NODES), Counter()
    for step in (8, 4):
        for first in range(step):
            holders = range(first, 64, step)
            chosen = sources.choose(holders, 1)
            assert sorted(chosen) == list(receivers)
            for receiver, source in chosen.items():
                assert source in holders
                assert NODES[source] == NODES[receiver]
                assert (source == receiver) == (receiver in holders)
                sent[source] += source != receiver
    # The ranks that are no receivers keep nothing for themselves, and so send more.
    for kind in (set(receivers), set(range(64)) - set(receivers)):
        assert len({sent[rank] for rank in kind}) <= 1


def test_holders_and_receivers_take_turns_on_the_network():
    sources, holders = Sources(range(8, 16), NODES), range(8)
    links = [pair for _ in range(8) for pair in sources.choose(holders, 1).items() if pair[1] in holders]
    receivers, senders = zip(*links, strict=True)
    assert (sorted(receivers), sorted(senders)) == (list(range(8, 16)), list(holders))


def test_tensors_of_mixed_types_each_start_on_their_own_boundary():
    layout = Layout({"a": ((3,), torch.bfloat16), "b": ((2,), torch.float32), "c": ((1,), torch.bfloat16)})
    assert [(entry.name, entry.start, entry.end) for entry in layout.entries] == [
        ("b", 0, 8),
        ("a", 8, 14),
        ("c", 14, 16),
    ]
