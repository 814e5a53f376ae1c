"""Ray actors for one group: finding a cluster, placing the ranks, and waiting on them without hanging on a failure.

Whatever is started here is registered for clean-up, and nothing else is stopped.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from megatron_rl import lockstep
from megatron_rl.compat.ray import keeping_sigterm_handler, loopback_ray
from megatron_rl.device import resolve
from megatron_rl.dispatch.actor import Failure, RankActor
from megatron_rl.dispatch.relay import relayed
from megatron_rl.errors import InputError, WorkerError
from megatron_rl.garbage import without_collections
from megatron_rl.ranks import LOOPBACK

# After the first failure, how long the other ranks get to report theirs. The first to arrive may only be a symptom.
_LEAST_GRACE_SECONDS = 2.0
_STORING_THREADS = 4
_DIED = "its process died."
# A share of a CPU per rank, so that any layout fits on a laptop.
_BUNDLES: dict[str, dict[str, float]] = {"cpu": {"CPU": 0.01}, "cuda": {"CPU": 1, "GPU": 1}}

_Result = TypeVar("_Result")


class _Connection:
    """The groups of one driver share the connection that the first of them made."""

    users = 0
    cleanup = ExitStack()


def _has_cluster() -> bool:
    """If not, `connected` starts Ray on this machine."""
    return ray.is_initialized() or os.environ.get("RAY_ADDRESS", "local") != "local"


@contextmanager
def connected() -> Iterator[None]:
    if not ray.is_initialized():
        if not _has_cluster():
            _Connection.cleanup.enter_context(loopback_ray())
        else:
            with keeping_sigterm_handler():
                ray.init()
            _Connection.cleanup.callback(ray.shutdown)  # only disconnects
    _Connection.users += 1
    try:
        yield
    finally:
        _Connection.users -= 1
        if not _Connection.users:
            _Connection.cleanup.close()


def expected_device(option: str) -> str:
    """Return where a group with this `device` option would run, without starting Ray."""
    if not _has_cluster():
        return resolve(option, has_gpu=torch.cuda.is_available())
    with connected():
        return resolve(option, has_gpu=bool(ray.cluster_resources().get("GPU")))


def on_each_node(function: Callable[[], _Result], device: str) -> list[_Result]:
    """Call `function` on every node that can hold a rank on `device`. Without a cluster, call it in this process."""
    if not _has_cluster():
        return [function()]
    with connected():
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].keys() >= _BUNDLES[device].keys()]
        # With max_calls its process then ends, and does not idle with torch in its memory.
        task = ray.remote(num_cpus=0, max_calls=1)(lambda: function())
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        try:
            return ray.get([task.options(scheduling_strategy=place).remote() for place in places])
        except ray.exceptions.RayError as error:
            raise WorkerError(f"A node of the Ray cluster could not be examined: {error}") from None


def _rank_environment() -> dict[str, str]:
    """Ray sets these before an actor imports anything. The job's own value wins, and then the driver's."""
    given = {**os.environ, **ray.get_runtime_context().runtime_env.get("env_vars", {})}
    # torch 2.15's new NCCL backend makes every group's communicator at once, and a rank never uses many of them.
    return {"TORCH_DIST_USE_NCCL2": given.get("TORCH_DIST_USE_NCCL2", "0")}


def _whereabouts() -> tuple[str, str, list[str]]:
    return ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids()))


class Ranks:
    """Attributes:
    device: `cpu` or `cuda`.
    places: Each rank's address, Ray node and GPUs.
    threads: The CPU threads that each rank may use.
    failure: Why the actors were stopped, once a failure has stopped them.
    has_died: Whether that failure was the end of a rank's process.
    """

    def __init__(self, size: int, device: str, placement_group: Any, placement_timeout: float) -> None:
        self.failure: str | None = None
        self.has_died = False
        self._actors: list[Any] = []
        self._failures_seen = 0
        with ExitStack() as cleanup:
            cleanup.enter_context(connected())
            offered = placement_group.bundle_specs if placement_group is not None else [ray.cluster_resources()]
            self.device = resolve(device, has_gpu=any(bundle.get("GPU") for bundle in offered))
            group = placement_group
            if group is None:
                group = ray.util.placement_group([_BUNDLES[self.device]] * size, strategy="PACK")
                cleanup.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
            self._await_placement(group, size, placement_timeout)
            cleanup.callback(self._kill)
            self._spawn(group, size, reorder=placement_group is None)
            cleanup.enter_context(relayed(self._actors[0]))
            self._cleanup = cleanup.pop_all()

    def _await_placement(self, group: Any, size: int, timeout: float) -> None:
        bundles = group.bundle_specs[:size]
        if len(bundles) < size or (self.device == "cuda" and not all(bundle.get("GPU") for bundle in bundles)):
            raise InputError(f"The layout needs {size} {self.device} bundles, but the placement group has {bundles}.")
        if not group.wait(timeout):
            free = {name: ray.available_resources().get(name, 0) for name in ("CPU", "GPU")}
            raise WorkerError(
                f"Ray could not place {size} ranks of {bundles[0]} within {timeout:g} s: it has {free} free. "
                "To use a running cluster, call ray.init() first or set RAY_ADDRESS."
            )

    def _spawn(self, group: Any, size: int, reorder: bool) -> None:
        # The bundle reserves the GPU. The actor takes a sliver of it, so that others can share a user's bundle.
        gpus = 0.01 if self.device == "cuda" else 0
        actor = ray.remote(num_cpus=0, num_gpus=gpus, runtime_env={"env_vars": _rank_environment()})(RankActor)
        path = [os.path.abspath(entry) for entry in sys.path]
        for bundle in range(size):
            strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
            self._actors.append(actor.options(scheduling_strategy=strategy).remote(path))
        places = self.wait([actor.apply.remote(_whereabouts) for actor in self._actors], None)
        if reorder:  # neighbouring ranks, which share a TP group, go on one machine
            order = sorted(range(size), key=places.__getitem__)
            self._actors, places = [self._actors[at] for at in order], [places[at] for at in order]
        self.places = places
        crowd = Counter(node for _, node, _ in places)
        cpus = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
        self.threads = [max(1, int(cpus[node] // crowd[node])) for _, node, _ in places]
        self.host = LOOPBACK if len({address for address, _, _ in places}) == 1 else places[0][0]
        self.port = ray.get(self._actors[0].listen.remote(self.host))

    def submit(self, action: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Start an action of `RankActor` on every rank, each with its own arguments."""
        return [
            actor.run.remote(os.getcwd(), self._failures_seen, action, *own)
            for actor, own in zip(self._actors, arguments, strict=True)
        ]

    @staticmethod
    def share(values: Sequence[Any]) -> list[Any]:
        """Serialize each distinct value once, before any rank starts, so that a bad one cannot strand the others."""
        distinct = {id(value): value for value in values}
        try:
            # Ray copies into its store without the GIL, so one batch is pickled while others are copied.
            with without_collections(), ThreadPoolExecutor(_STORING_THREADS) as pool:
                put: Any = pool.map if len(distinct) > 1 else map  # an exit handler can save, but cannot use a pool
                references = dict(zip(distinct, put(ray.put, distinct.values()), strict=True))
        except TypeError as error:
            raise InputError(f"An argument cannot be pickled for the workers: {error}") from error
        return [references[id(value)] for value in values]

    @staticmethod
    def ready(references: list[Any]) -> bool:
        """Whether `wait` would return or raise soon."""
        done, running = ray.wait(references, num_returns=len(references), timeout=0)
        return not running or any(isinstance(_outcome(reference), Failure) for reference in done)

    def wait(self, references: list[Any], timeout: float | None) -> list[Any]:
        """Return every rank's result. Unless all ranks failed at the same collective, a failure stops them all."""
        outcomes: dict[int, Any] = {}
        running = {reference: rank for rank, reference in enumerate(references)}
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while running and (left := deadline - time.monotonic()) > 0:
            for reference in ray.wait(list(running), timeout=min(left, 60))[0]:
                outcome = outcomes[running.pop(reference)] = _outcome(reference)
                if isinstance(outcome, Failure):
                    grace = max(outcome.position.grace_seconds, _LEAST_GRACE_SECONDS)
                    deadline = min(deadline, time.monotonic() + grace)

        failures = {rank: outcome for rank, outcome in outcomes.items() if isinstance(outcome, Failure)}
        if not failures and not running:
            return [outcomes[rank] for rank in range(len(references))]
        self._failures_seen += 1
        if failures:
            rank, first = min(failures.items(), key=lambda item: item[1].time)
            message = f"rank {rank}{f' on {first.host}' if first.host else ''}: {first.summary}\n\n{first.traceback}"
            self.has_died = first.summary == _DIED
            if len(failures) == len(references) and lockstep.are_in_step([one.position for one in failures.values()]):
                if first.agreed is None or any(other.agreed is not first.agreed for other in failures.values()):
                    raise WorkerError(message)
                summary = failures[0].summary
                raise first.agreed(summary if summary.startswith("rank ") else f"rank 0: {summary}")
        else:
            late = ", ".join(f"rank {rank}" for rank in sorted(running.values()))
            message = f"{late} did not finish within the timeout of {timeout:g} s."
        self.failure = message
        self._kill()
        raise WorkerError(message)

    @property
    def are_running(self) -> bool:
        return bool(self._actors) and ray.is_initialized()

    def close(self) -> None:
        self._cleanup.close()

    def _kill(self) -> None:
        while self._actors and ray.is_initialized():
            ray.kill(self._actors.pop())


class OnRanks(Protocol):
    """A `WorkerGroup`, to whatever is placed beside it."""

    _ranks: Ranks


def _outcome(reference: Any) -> Any:
    # These get time 0: a death is the cause, and the broken connections that its peers report follow from it.
    try:
        return ray.get(reference)
    except ray.exceptions.RayActorError as error:
        return Failure("", 0.0, _DIED, str(error), lockstep.LOST)
    except ray.exceptions.RayError as error:
        return Failure(
            "", 0.0, "Ray could not deliver the call or its result.", str(error), lockstep.Position(True, {})
        )
