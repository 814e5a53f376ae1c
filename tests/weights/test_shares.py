"""Which rank gets which experts, and the stages before a transport, without a server."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megatron_rl import MegatronWorker
from megatron_rl.bridges.served_experts import divided_experts
from megatron_rl.weights.bucket import EMPTY, Bucket, Layout
from megatron_rl.weights.export import plan_shared_buckets
from megatron_rl.weights.shares import has_blocks_of_experts, rank_shares, traffic
from megatron_rl.weights.source import Delivery
from megatron_rl.weights.stages import Stages
from tests.support.ranks import on_ranks
from tests.support.servers import sharded_source
from tests.support.workers import config

PLAIN = {"tp_size": 8, "pp_size": 1, "ep_size": 8, "moe_dp_size": 1, "dwdp_size": 1, "init_expert_location": "trivial"}


@pytest.mark.parametrize(
    ("flags", "firsts"),
    [
        ({}, [0, 2, 4, 6, 8, 10, 12, 14]),
        ({"ep_size": 2}, [0, 0, 0, 0, 8, 8, 8, 8]),
        ({"ep_size": 2, "moe_dp_size": 2}, [0, 0, 8, 8, 0, 0, 8, 8]),
        ({"ep_size": 4, "tp_size": 4, "pp_size": 2}, [0, 4, 8, 12, 0, 4, 8, 12]),
    ],
)
def test_each_rank_has_a_block_of_consecutive_experts(flags, firsts):
    assert has_blocks_of_experts(facts := PLAIN | flags)
    assert rank_shares(facts, 16) == [set(range(first, first + 16 // facts["ep_size"])) for first in firsts]


@pytest.mark.parametrize(
    "flags",
    [
        {"ep_size": 1},
        {"enable_eplb": True},
        {"ep_num_redundant_experts": 8},
        {"init_expert_location": "counts.json"},
        {"init_expert_location": None},
        {"elastic_ep_backend": "mooncake"},
        {"dwdp_size": 8},
    ],
    ids=str,
)
def test_any_other_placement_gets_all_experts(flags):
    assert not has_blocks_of_experts(PLAIN | flags)


def test_stacked_experts_and_unknown_models_are_not_divided(tiny):
    names = {name: load_file(f"{tiny(name)}/model.safetensors") for name in ("deepseek", "granite")}
    assert divided_experts("deepseek_v3", names["deepseek"]) == 16
    assert divided_experts("deepseek", names["deepseek"]) == divided_experts("granitemoe", names["granite"]) == 0


def test_the_ranks_fill_their_buckets_side_by_side():
    loads = {"norm": dict.fromkeys(range(4), 1), "embedding": dict.fromkeys(range(4), 25)}
    loads |= {f"{rank}.{number}": {rank: 3} for rank in range(4) for number in range(9)}
    buckets = plan_shared_buckets(loads, 10)
    assert sorted(name for bucket in buckets for name in bucket) == sorted(loads)
    filled = [sum((Counter(loads[name]) for name in bucket), Counter()) for bucket in buckets]
    assert filled == [dict.fromkeys(range(4), size) for size in (10, 25, 9, 9)]


def test_lanes_add_up_and_ranks_of_one_lane_count_once():
    counts = [(0, Counter({None: 5, 0: 10})), (0, Counter({None: 5, 1: 20})), (2, Counter({None: 1, 1: 100}))]
    shares = {"routed": [frozenset({0}), frozenset({1})], "whole": [None]}
    assert traffic(counts, shares) == (136, {"routed": [16, 126], "whole": [136]})


def bucket_of(tensors):
    layout = Layout({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
    bucket = Bucket(layout, torch.empty(layout.nbytes, dtype=torch.uint8))
    for name, view in layout.views(bucket.buffer).items():
        view.copy_(tensors[name])
    return bucket


def tensors_of(bucket):
    return bucket.layout.views(bucket.buffer)


def test_a_share_keeps_the_tensors_that_are_derived_from_its_experts():
    own = {"a.experts.1.w": torch.arange(3).bfloat16(), "a.experts.1.w_scale_inv": torch.ones(1), "b": torch.ones(2)}
    own["a.shared_experts.w:delta"] = torch.arange(3, dtype=torch.uint8)
    bucket = bucket_of({"a.experts.11.w": torch.zeros(5)} | own | {"a.experts.0.w": torch.zeros(1).bfloat16()})
    torch.testing.assert_close(tensors_of(bucket.select(frozenset({1}))), own, rtol=0, atol=0)
    assert bucket.select(None) is bucket.select(frozenset({0, 1, 11})) is bucket


def test_a_stages_result_is_in_the_transports_memory_and_outlasts_the_next():
    def double(bucket, new):
        result = new(bucket.layout)
        tensors_of(result)["x"].copy_(2 * tensors_of(bucket)["x"])
        return result

    def allocate(size):
        allocated.append(torch.empty(size, dtype=torch.uint8))
        return allocated[-1]

    for stages, factor in (([double, double], 4), ([double, lambda bucket, new: bucket], 2)):
        allocated, staged, last = [], Stages(stages, torch.device("cpu"), allocate), None
        for size in (2, 4, 3, 1):
            result = staged.run(bucket_of({"x": torch.full((size,), size)}))
            assert result.buffer.data_ptr() in [buffer.data_ptr() for buffer in allocated]
            for earlier, length in filter(None, (last, last := (result, size))):
                assert tensors_of(earlier)["x"].tolist() == [factor * length] * length
        assert not staged.run(EMPTY).layout.entries


def test_no_expert_moves_between_ranks_that_are_divided_as_the_server_is(tiny):
    path, shares = tiny("moe"), (frozenset({0, 1}), frozenset({2, 3}))
    options = config(path, parallel={"dp": 2, "ep": 2})

    def run():
        with MegatronWorker(options) as worker:
            source, found = sharded_source(worker), []
            for wanted in (shares, shares[::-1], ()):
                with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as exchange:
                    delivery = Delivery((0, 1), (0, 1), 20_000, wanted)
                    buckets = source.buckets(delivery, lambda size: torch.empty(size, dtype=torch.uint8), again=False)
                    kept = [tensors_of(Bucket(layout, buffer.clone())) for layout, buffer in buckets]
                messages = [message for call in exchange.call_args_list for message in call.args[0]]
                found.append((kept, sum(len(one.tensor) for one in messages if one.op is dist.irecv)))
            return found

    stored = load_file(f"{path}/model.safetensors")
    halves = [
        {name: one for name, one in stored.items() if not any(f"experts.{other}." in name for other in others)}
        for others in ((2, 3), (0, 1))
    ]
    half = sum(one.nbytes for name, one in stored.items() if name not in halves[0])
    for rank, (aligned, crossed, whole) in enumerate(on_ranks(2, run)):
        for (kept, _), wanted in ((aligned, halves[rank]), (crossed, halves[1 - rank]), (whole, stored)):
            torch.testing.assert_close(
                {name: one for bucket in kept for name, one in bucket.items()}, wanted, rtol=0, atol=0
            )
            assert sum(map(len, kept)) == len(wanted)
            assert all(sum(one.nbytes for one in bucket.values()) <= 20_000 for bucket in kept)
        assert (aligned[1], crossed[1]) == (0, half)
        assert len(aligned[0]) < len(whole[0])
