"""A node's host memory: what `plan` counts and checks, and what the trainer asks of its real nodes."""

import re

import pytest
import ray

from megatron_rl.compat.ray import cluster_node
from megatron_rl.dispatch.cluster import connected
from megatron_rl.host_memory import cgroup_limit
from megatron_rl.plan import host
from megatron_rl.plan.nodes import Node, used_nodes
from megatron_rl.trainer.config_file import read_config

GIB = 2**30
PARAMETERS = 30.53e9
RUN = """\
model: {path: Qwen/Qwen3-30B-A3B}
parallel: {tp: 4, dp: 4, ep: 8}
optimizer: {offload: true}
data: {path: absent.jsonl}
rollout: {max_new_tokens: 4096, sglang: {replicas: 2, tp: 4}}
steps: 10
output_dir: out
"""


def number(result, pattern):
    return float(re.search(pattern.replace("N", r" *([\d.]+)"), result.output)[1])


def test_the_host_is_checked_only_if_its_size_is_given(plan):
    unchecked = plan()
    least, roomy = number(unchecked, "needs N GiB of host"), number(unchecked, "on nodes with N GiB")
    assert unchecked.exit_code == 0
    assert least > 16 * PARAMETERS / 2 / GIB  # each of two nodes has half of the optimizer

    small = plan(f"--host-gib {least - 1}")
    assert (small.exit_code, f"does NOT fit in {least - 1:g} GiB" in small.output) == (1, True)
    assert "would fit on 32 GPUs" in small.output
    blocking, background = plan(f"--host-gib {roomy - 1}"), plan(f"--host-gib {roomy}")
    assert (blocking.exit_code, "Saves block training" in blocking.output) == (0, True)
    assert (background.exit_code, "Saves run in the background" in background.output) == (0, True)
    assert plan(f"--host-gib {least} checkpoint.background=true").exit_code == 1
    assert "snapshot" not in plan("checkpoint.background=false").output


def test_each_part_is_a_nodes_share_of_the_whole(plan):
    result = plan("rollout.sglang.delta=true loss.kl_coef=0.1")
    assert number(result, "background saveN") == pytest.approx((2 + 2 + 12) * PARAMETERS / 2 / GIB, rel=0.01)
    assert number(result, "for deltasN") == pytest.approx(1.5 * 2 * PARAMETERS / 2 / GIB, rel=0.01)
    assert number(plan("lora='{r: 8, target_modules: [q_proj]}'"), "background saveN") < 0.5


def test_the_hidden_states_of_a_teacher_with_its_own_ranks_pass_through_the_driver(plan):
    teacher = "loss.name=gkd teacher.path=Qwen/Qwen3-30B-A3B rollout.replay_routes=false"
    shared, apart = plan(teacher), plan(f"{teacher} teacher.parallel='{{tp: 4, dp: 2, ep: 8}}'")
    for part in ("samples and routesN", "object storeN"):
        assert number(apart, part) - number(shared, part) == pytest.approx(64 * 8192 * 2048 * 2 / GIB, abs=0.1)


@pytest.mark.usefixtures("plan")
@pytest.mark.parametrize(
    ("overrides", "nodes", "has_room"),
    [
        ([], [(1000, 8), (1000, 8)], True),
        ([], [(1000, 8), (400, 8)], False),  # enough for the run, but not for a snapshot too
        ([], [(1000, 16)], False),
        ([], [(16, 0), (1000, 8), (1000, 8)], True),  # a small head, as on Kubernetes
        (["device=cpu"], [(1000, 8), (1000, 8)], False),  # what a GPU would hold is on the host too
        (["backend=fsdp", "parallel={dp: 16}"], [(1000, 8), (1000, 8)], True),
        (["backend=fsdp", "parallel={dp: 16}"], [(300, 8), (300, 8)], False),
        (["advantage.name=gae", "critic.parallel={tp: 4, dp: 2, ep: 8}"], [(700, 8)] * 3, False),
        (["advantage.name=gae", "critic.parallel={tp: 4, dp: 2, ep: 8}"], [(1000, 8)] * 3, True),
    ],
)
def test_every_node_must_have_room_for_a_snapshot(monkeypatch, caplog, overrides, nodes, has_room):
    found = [Node(gib * GIB, ranks, has_driver=at == 0) for at, (gib, ranks) in enumerate(nodes)]
    monkeypatch.setattr(host, "used_nodes", lambda: found)
    monkeypatch.setattr(host, "expected_device", lambda option: "cpu" if option == "cpu" else "cuda")
    assert host.has_room_for_snapshot(read_config("run.yaml", overrides)) == has_room
    assert not caplog.text


@pytest.mark.usefixtures("plan")
def test_an_estimate_that_fails_says_so_and_does_not_end_the_run(caplog):
    assert not host.has_room_for_snapshot(read_config("run.yaml", ["model.path=./gone", "device=cpu"]))
    assert "Saves will block training" in caplog.text


@pytest.mark.usefixtures("plan")
def test_the_estimate_starts_no_ray(monkeypatch, caplog):
    monkeypatch.setattr(ray._private.auto_init_hook, "auto_init_ray", lambda: pytest.fail("Ray would start."))
    assert not host.has_room_for_snapshot(read_config("run.yaml", ["device=cpu"]))
    assert "no Ray cluster" in caplog.text


@pytest.mark.slow
@pytest.mark.large
def test_each_node_of_a_real_cluster_reports_its_memory_and_its_ranks():
    with connected(), cluster_node("127.0.0.1", ray.get_runtime_context().gcs_address):
        group = ray.util.placement_group([{"CPU": 0.01}] * 2, strategy="STRICT_SPREAD")
        assert group.wait(60)
        nodes = used_nodes()
        ray.util.remove_placement_group(group)
    assert sorted((node.bundles, node.has_driver) for node in nodes) == [(1, False), (1, True)]
    assert all(GIB < node.memory <= cgroup_limit() for node in nodes)
