"""The nodes of the Ray cluster that this process is connected to: their memory, and what is placed on them."""

import sys
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_ASK_SECONDS = 120.0
# By a hierarchy's controller, which is empty in cgroups v2: its folder, and the files that limit a group's memory.
_LIMITS = {"": ("", ("memory.max", "memory.high")), "memory": ("memory", ("memory.limit_in_bytes",))}


class Node(NamedTuple):
    """Attributes:
    memory: The bytes that Ray's processes may use there.
    bundles: Of all placement groups. A rank takes one.
    """

    memory: int
    bundles: int
    has_driver: bool


def cgroup_limit(root: Path = Path("/")) -> int:
    """Return the tightest limit of this process's cgroups. Ray reads only the outermost, and so misses Slurm's."""
    limits, own = [sys.maxsize], root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for folder, names in (_LIMITS[one] for one in controllers.split(",") if one in _LIMITS):
            files = [root / "sys/fs/cgroup" / folder / one / name for one in (group, *group.parents) for name in names]
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)


def used_nodes() -> list[Node]:
    """Return the driver's node, and every node that has a bundle."""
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
