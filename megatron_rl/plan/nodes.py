"""The nodes of the Ray cluster that this process is connected to: their memory, and what is placed on them."""

from collections import Counter
from typing import NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megatron_rl.errors import InputError
from megatron_rl.host_memory import cgroup_limit

_ASK_SECONDS = 120.0


class Node(NamedTuple):
    """Attributes:
    memory: The bytes that Ray's processes may use there.
    bundles: Of all placement groups. A rank takes one.
    """

    memory: int
    bundles: int
    has_driver: bool


def used_nodes() -> list[Node]:
    """Return the driver's node, and every node that has a bundle."""
    if not ray.is_initialized():  # a call would start a Ray that listens on every interface
        raise InputError("This process is connected to no Ray cluster.")
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    bundles = Counter(node for group in groups for node in group["bundles_to_node_id"].values())
    here = ray.get_runtime_context().get_node_id()
    others, task = list(bundles.keys() - {here}), ray.remote(num_cpus=0, max_calls=1)(lambda: cgroup_limit())
    asked = [task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote() for node in others]
    limits = {here: cgroup_limit(), **dict(zip(others, ray.get(asked, timeout=_ASK_SECONDS), strict=True))}
    # Together these two are what was free when the node started.
    free = {
        node["NodeID"]: sum(int(node["Resources"].get(name, 0)) for name in ("memory", "object_store_memory"))
        for node in ray.nodes()
    }
    return [Node(min(limit, free[node]), bundles[node], node == here) for node, limit in limits.items()]
