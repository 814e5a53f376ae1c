"""Place SGLang servers on Ray: on a worker group's GPUs, or on GPUs of their own."""

import os
import secrets
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.device import resolve
from megatron_rl.dispatch.cluster import OnRanks, connected
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.ranks import LOOPBACK
from megatron_rl.rollout.base import check_count
from megatron_rl.rollout.sglang.flags import (
    check_flags,
    check_memory_saver,
    check_true_on_policy_flags,
    default_flags,
    with_absolute_paths,
)
from megatron_rl.rollout.sglang.interpreter import anchored
from megatron_rl.rollout.sglang.model_flags import with_model_flags
from megatron_rl.rollout.sglang.process import ServerProcess
from megatron_rl.rollout.sglang.replicas import MAX_REPLICAS, find_key

_PLACEMENT_SECONDS = 120
_MAX_TP = 1024


class _Keeper:
    """An actor that holds a server's resources, and is its parent."""

    def __init__(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process; the driver ends this one

    def placed(self) -> None: ...

    def start(self, python: str | None, flags: dict[str, Any], environment: dict[str, str], local: bool) -> None:
        if flags.get("enable_memory_saver"):
            check_memory_saver()
        if gpus := ray.get_gpu_ids():  # Ray may have been told to leave this variable alone
            environment = {**environment, "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
        self._server = ServerProcess(python, flags, environment, LOOPBACK if local else ray.util.get_node_ip_address())

    def wait(self, timeout: float) -> str:
        return self._server.wait(timeout)

    def stop(self) -> None:
        self._server.close()


@contextmanager
def launched(
    model: str,
    replicas: int,
    tp: int,
    ep: int,
    attention_dp: int,
    quantization: str | None,
    beside: OnRanks | None,
    given: Mapping[str, Any],
    python: str | os.PathLike[str] | None,
    device: str,
    api_key: str | None,
    timeout: float,
    true_on_policy: bool,
) -> Iterator[tuple[list[str], str, str]]:
    """Yield the servers' URLs, their key for generation and their admin key."""
    flags = {name: with_absolute_paths(value) for name, value in check_flags(given).items()}
    check_count("replicas", replicas, MAX_REPLICAS)
    check_count("tp", tp, _MAX_TP)
    if true_on_policy:
        check_true_on_policy_flags(flags, tp)
        flags["true_on_policy"] = True
    flags = with_model_flags(flags, locate(model, ["config.json"]))
    api_key = find_key("api_key", api_key, "SGLANG_API_KEY") or secrets.token_hex(32)
    admin_key = secrets.token_hex(32)
    with connected(), ExitStack() as cleanup:
        device = beside._ranks.device if beside else resolve(device, has_gpu=bool(ray.cluster_resources().get("GPU")))
        apart: _Place = {"num_cpus": 0, "num_gpus": tp if device == "cuda" else 0}, {}
        places = _beside(replicas, tp, beside) if beside else [apart] * replicas
        keepers = [ray.remote(_Keeper).options(**options).remote() for options, _ in places]
        cleanup.callback(_stop, keepers)
        placed = [keeper.placed.remote() for keeper in keepers]
        if ray.wait(placed, num_returns=len(placed), timeout=_PLACEMENT_SECONDS)[1]:
            raise RolloutError(
                f"Ray could not place {replicas} servers of {tp} GPUs within {_PLACEMENT_SECONDS} s: "
                f"it has {ray.available_resources().get('GPU', 0):g} free. To share the trainer's, colocate them."
            )
        flags |= default_flags(flags, device)
        flags.setdefault("incremental_streaming_output", True)  # or else each event repeats the response so far
        folder = os.path.expanduser(model)
        flags |= {"model_path": os.path.abspath(folder) if os.path.isdir(folder) else model, "tp_size": tp}
        flags |= {name: size for name, size in (("ep_size", ep), ("attn_dp_size", attention_dp)) if size > 1}
        flags |= {"device": device, **({"enable_memory_saver": True} if beside and device == "cuda" else {})}
        keys = {"SGLANG_API_KEY": api_key, "SGLANG_ADMIN_API_KEY": admin_key}
        python = anchored(python)
        local = len({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}) == 1
        # Replicas with one seed would draw the same responses.
        first = flags.get("random_seed", 0) * replicas
        seeds = [{"random_seed": (first + at) % 2**32} for at in range(replicas)]  # NumPy takes no larger one
        starts = zip(keepers, seeds, places, strict=True)
        _results([one.start.remote(python, flags | seed, keys | gpus, local) for one, seed, (_, gpus) in starts])
        yield _results([keeper.wait.remote(timeout) for keeper in keepers]), api_key, admin_key


_Place = tuple[dict[str, Any], dict[str, str]]  # the actor's options, and the server's environment


def _beside(replicas: int, tp: int, workers: OnRanks) -> list[_Place]:
    """Replica `i` is on the GPUs of ranks `i * tp` and up."""
    ranks, found = workers._ranks.places, []
    if replicas * tp > len(ranks):
        raise InputError(f"{replicas} replicas of tp={tp} do not fit beside {len(ranks)} ranks.")
    for start in range(0, replicas * tp, tp):
        _, nodes, gpus = zip(*ranks[start : start + tp], strict=True)
        if len(set(nodes)) > 1:
            raise InputError(f"tp={tp} would put a replica on several machines. Choose one that divides them.")
        options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(nodes[0], soft=False)}
        found.append((options, {"CUDA_VISIBLE_DEVICES": ",".join(gpu for own in gpus for gpu in own)}))
    return found


def _results(references: list[Any]) -> list[Any]:
    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def _stop(keepers: list[Any]) -> None:
    if ray.is_initialized():
        with suppress(ray.exceptions.RayError):  # a server also ends with its keeper
            ray.wait([keeper.stop.remote() for keeper in keepers], num_returns=len(keepers), timeout=10)
        for keeper in keepers:
            ray.kill(keeper)
