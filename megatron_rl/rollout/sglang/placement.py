"""Where launched servers run: on a worker group's GPUs, or on GPUs that stay reserved for them.

A replica has one part on each of its nodes, and all its parts have equally many ranks.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from megatron_rl.errors import InputError, RolloutError

PLACEMENT_SECONDS = 120


class Part(NamedTuple):
    """The options of the Ray actor that runs it, and the variables that tell it its GPUs."""

    options: dict[str, Any]
    environment: dict[str, str]


def beside_ranks(replicas: int, tp: int, ranks: Sequence[tuple[str, str, list[str]]]) -> list[list[Part]]:
    """Replica `i` is on the GPUs of ranks `i * tp` and up. `ranks` has each one's address, node and GPUs."""
    if replicas * tp > len(ranks):
        raise InputError(f"{replicas} replicas of tp={tp} do not fit beside {len(ranks)} ranks.")
    places = []
    for start in range(0, replicas * tp, tp):
        runs = [(node, list(run)) for node, run in itertools.groupby(ranks[start : start + tp], lambda rank: rank[1])]
        if len(set(sizes := [len(run) for _, run in runs])) > 1:
            raise InputError(
                f"tp={tp} would give a replica {sizes} ranks on its machines, but SGLang needs as many on each. "
                "Choose a tp that divides the ranks of a machine, or is a multiple of them."
            )
        places.append([_beside(node, [gpu for _, _, own in run for gpu in own]) for node, run in runs])
    return places


def _beside(node: str, gpus: list[str]) -> Part:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return Part({"num_cpus": 0, "scheduling_strategy": strategy}, {"CUDA_VISIBLE_DEVICES": ",".join(gpus)})


def count_nodes(tp: int, sizes: Sequence[float], device: str) -> int:
    """Return the fewest nodes that hold a replica in equal parts. `sizes` has each node's GPUs, or else its CPUs."""
    for nodes in range(1, len(sizes) + 1):
        if tp % nodes == 0 and sum(size >= tp // nodes for size in sizes) >= nodes:
            return nodes
    if device == "cpu":  # ranks can share a CPU
        return 1
    raise InputError(
        f"A replica of tp={tp} cannot be split evenly over the cluster's nodes, which have "
        f"{[int(size) for size in sizes]} GPUs. Choose a tp that fits one node or fills several, or add nodes."
    )


@contextmanager
def reserved(replicas: int, tp: int, device: str) -> Iterator[list[list[Part]]]:
    """A replica gets all its nodes or none, so two never wait for each other. It keeps them while it is dead."""
    resource = "GPU" if device == "cuda" else "CPU"
    nodes = count_nodes(tp, [node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]], device)
    gpus = tp // nodes if device == "cuda" else 0
    bundle: dict[str, float] = {"GPU": gpus} if gpus else {"CPU": 0.01}
    # Small replicas are packed together, which leaves whole nodes for others.
    wanted = [([bundle] * nodes, "STRICT_SPREAD")] * replicas if nodes > 1 else [([bundle] * replicas, "PACK")]
    with ExitStack() as cleanup:
        groups = []
        for bundles, strategy in wanted:
            groups.append(ray.util.placement_group(bundles, strategy))
            cleanup.callback(_remove, groups[-1])
        if not all(group.wait(PLACEMENT_SECONDS) for group in groups):
            raise RolloutError(
                f"Ray could not place {replicas} servers of {tp} GPUs within {PLACEMENT_SECONDS} s. Each needs "
                f"{tp // nodes} free GPUs on {'one node' if nodes == 1 else f'each of {nodes} nodes'}. "
                "To share the trainer's, colocate them."
            )
        slots = [PlacementGroupSchedulingStrategy(group, at) for group in groups for at in range(group.bundle_count)]
        parts = [Part({"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": slot}, {}) for slot in slots]
        yield [parts[at : at + nodes] for at in range(0, len(parts), nodes)]


def _remove(group: Any) -> None:
    if ray.is_initialized():
        ray.util.remove_placement_group(group)
