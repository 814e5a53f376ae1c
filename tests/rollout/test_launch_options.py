"""Where replicas go, what they read, and what is found out before any model loads."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from megatron_rl import InputError, RolloutError, WorkerGroup
from megatron_rl.rollout import SGLangEngine
from megatron_rl.rollout.sglang import launch
from megatron_rl.rollout.sglang.config import SGLangConfig
from megatron_rl.rollout.sglang.flags import can_start_empty
from megatron_rl.rollout.sglang.placement import beside_ranks, count_nodes
from tests.support.models import save_with_fp32_routers
from tests.support.workers import config

RANKS = [(f"192.0.2.{rank // 4}", str(rank // 4) * 56, [str(rank % 4)]) for rank in range(16)]


@pytest.mark.parametrize(
    ("tp", "sizes", "device", "nodes"),
    [
        (8, [0, 8, 8], "cuda", 1),
        (16, [0, 8, 8, 8], "cuda", 2),
        (12, [8, 8], "cuda", 2),
        (16, [8, 4, 4, 4], "cuda", 4),
        (2, [1, 1], "cpu", 2),
        (4, [2], "cpu", 1),
    ],
)
def test_a_replica_takes_the_fewest_nodes_that_hold_equal_parts(tp, sizes, device, nodes):
    assert count_nodes(tp, sizes, device) == nodes


def test_a_replica_that_no_nodes_hold_in_equal_parts_is_refused():
    with pytest.raises(InputError, match=r"tp=16 cannot be split evenly.*\[8, 4, 4\] GPUs"):
        count_nodes(16, [8, 4, 4], "cuda")
    with pytest.raises(InputError, match=r"tp=6 would give a replica \[4, 2\] ranks"):
        beside_ranks(1, 6, RANKS)


def test_a_colocated_replica_has_the_gpus_of_its_ranks_on_each_node():
    def described(replicas, tp):
        return [
            [(part.options["scheduling_strategy"].node_id[0], part.environment["CUDA_VISIBLE_DEVICES"]) for part in one]
            for one in beside_ranks(replicas, tp, RANKS)
        ]

    assert described(2, 8) == [[("0", "0,1,2,3"), ("1", "0,1,2,3")], [("2", "0,1,2,3"), ("3", "0,1,2,3")]]
    assert described(3, 2) == [[("0", "0,1")], [("0", "2,3")], [("1", "0,1")]]


@pytest.mark.parametrize(
    "flags",
    [
        {"load_format": "auto"},
        {"enable_lora": True},
        {"enable_weights_cpu_backup": True},
        {"speculative_algorithm": "EAGLE"},
    ],
)
def test_a_server_reads_the_checkpoint_if_an_update_would_not_bring_all_that_it_needs(flags):
    assert can_start_empty({"enable_lora": False, "mem_fraction_static": 0.7})
    assert not can_start_empty(flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 8, "ep": 3}, "ep=3 must divide tp=8"),
        ({"attention_dp": 2}, "attention_dp=2 must divide tp=1"),
        ({"tp": 2, "ep": 2, "flags": {"ep-size": 2}}, "ep=2 and SGLang's flag ep_size set the same thing"),
        ({"flags": {"node_rank": 1}}, "node_rank cannot be passed through"),
        ({"tp": 2, "attention_dp": 2}, "SGLang's llama has no attention DP"),
        ({"max_relaunches": -1}, "max_relaunches"),
    ],
)
def test_sizes_that_sglang_could_not_serve_are_refused_before_anything_starts(options, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(ValueError, match=message):
        SGLangEngine.launch(tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        SGLangConfig(**options).check_servers(str(tmp_path), routes=False)


@pytest.mark.parametrize(
    ("start", "stop_at", "has_weights"),
    [
        (lambda name: WorkerGroup(config(name)), "dispatch.cluster.Ranks", True),
        (SGLangEngine.launch, "rollout.sglang.launch.connected", True),
        (lambda name: SGLangEngine.launch(name, released=True), "rollout.sglang.launch.connected", False),
        (lambda name: SGLangEngine.launch(name, released=True, verify="none"), "rollout.sglang.launch.connected", True),
    ],
)
def test_the_weights_that_will_be_read_are_downloaded_before_ray_starts(
    tiny, tmp_path, monkeypatch, start, stop_at, has_weights
):
    def fetch(name, *, allow_patterns):
        for pattern in allow_patterns:
            for file in Path(tiny("llama")).glob(pattern):
                shutil.copy(file, tmp_path)
        return tmp_path

    def stop(*arguments):
        raise RolloutError("Ray would start now.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: fetch(name, allow_patterns=[file]) / file)
    monkeypatch.setattr(f"megatron_rl.{stop_at}", stop)
    with pytest.raises(RolloutError, match="Ray would start now"):
        start("someone/model")
    assert (tmp_path / "model.safetensors").exists() is has_weights


def test_a_model_that_is_still_on_the_hub_is_served_with_its_routers_in_fp32(monkeypatch, tmp_path):
    hub, cache = Path(save_with_fp32_routers(tmp_path / "hub", "deepseek")), tmp_path / "cache"
    cache.mkdir()

    def fetch(name, *, allow_patterns, **options):
        for file in (file for pattern in allow_patterns for file in hub.glob(pattern)):
            shutil.copy(file, cache)
        return cache

    def stop(place, python, flags, *rest):
        raise RolloutError(f"A server would start with {flags}.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: fetch(name, allow_patterns=[file]) / file)
    monkeypatch.setattr(launch, "connected", nullcontext)
    monkeypatch.setattr(launch.ray, "cluster_resources", dict)
    monkeypatch.setattr(launch, "reserved", lambda *arguments: nullcontext([None]))
    monkeypatch.setattr(launch, "Keepers", stop)
    with pytest.raises(RolloutError, match="'router_fp32': True"):
        SGLangEngine.launch("someone/model")
