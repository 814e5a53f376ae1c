"""A node's host memory, and whether it has room for a background save's snapshot.

The parts add up, whatever phase each is for. torch keeps the pinned memory that it has once allocated, and a snapshot
lasts until its files are written.
"""

import logging
from typing import NamedTuple

from megatron_rl.dispatch.cluster import expected_device
from megatron_rl.host_memory import USABLE
from megatron_rl.plan.activations import element_bytes
from megatron_rl.plan.groups import Group
from megatron_rl.plan.job import Hardware, Job
from megatron_rl.plan.nodes import used_nodes
from megatron_rl.plan.samplers import GIB, Replica
from megatron_rl.trainer.config import CheckpointConfig, RunConfig
from megatron_rl.weights.hf_shards import SHARD_BYTES

_LOG = logging.getLogger(__name__)
_SNAPSHOT_USABLE = 0.85  # a blocking save only costs time, so a snapshot must leave a margin for the estimate's errors
# Of a process that has loaded torch. With a GPU it also has CUDA's and NCCL's libraries and buffers: not measured.
_CPU_PROCESS, _GPU_PROCESS = 3 * GIB // 4, 4 * GIB
_TOKEN_BYTES = 32  # a sample's id, mask, advantage and several log-probs
_DELTA_PEAK = 1.5  # the copy, and beside it the most changes that are still sent as a delta


class HostMemory(NamedTuple):
    """Bytes on one node.

    Attributes:
        offloaded: The optimizer's state and a teacher's layers.
        parked: What leaves the GPUs while colocated servers generate, the ranks' and the servers'.
        delta: The weights as they were last sent.
        batches: The driver's samples, with their routes.
        export: The files that the ranks are writing in Hugging Face's format.
        processes: On a CPU, with all that they would keep on a GPU.
    """

    offloaded: int = 0
    parked: int = 0
    delta: int = 0
    batches: int = 0
    object_store: int = 0
    export: int = 0
    processes: int = 0
    snapshot: int = 0

    def least_node(self, run: RunConfig) -> float:
        """Return the memory that a node must have. A snapshot counts only if the config insists on one."""
        return (sum(self) - self.snapshot * (background_option(run) is not True)) / USABLE

    @property
    def least_node_for_snapshot(self) -> float:
        return sum(self) / _SNAPSHOT_USABLE


def background_option(run: RunConfig) -> bool | str:
    return (run.checkpoint or CheckpointConfig()).background


def has_room_for_snapshot(run: RunConfig) -> bool:
    """Whether the run may save in the background. Its Ray cluster and its workers must be up."""
    try:
        run = run.model_copy(update={"device": expected_device(run.device)})
        job = Job.read(run, Hardware())
        nodes = used_nodes()
        return all(on_node(job, one.bundles, one.has_driver).least_node_for_snapshot <= one.memory for one in nodes)
    except Exception as error:  # an estimate must not end a run, and a blocking save is always right
        _LOG.warning("Saves will block training, since the host memory could not be estimated: %r", error)
        return False


def on_fullest_node(job: Job) -> HostMemory:
    return on_node(job, job.gpus if job.run.device == "cpu" else job.hardware.gpus_per_node, has_driver=True)


def fits_host(job: Job) -> bool:
    limit = job.hardware.host_gib
    return limit is None or on_fullest_node(job).least_node(job.run) <= limit * GIB


def on_node(job: Job, places: int, has_driver: bool) -> HostMemory:
    """For a node with this many places for ranks and servers' GPUs. Any rank may be there, so the fullest count."""
    run, replica, is_cpu = job.run, job.replica, job.run.device == "cpu"
    each = [
        memory
        for group in job.groups
        for memory in (_of_rank(job, group, stage) for stage in group.stages)
        for _ in range(min(places, group.config.parallel.world_size // len(group.stages)))
    ]
    parts = [HostMemory(*(sum(sorted(part, reverse=True)[:places]) for part in zip(*each, strict=True)))]
    if replica:
        free = places if replica.config.colocate or is_cpu else max(places - len(each), 0)
        parts += [_of_server_gpu(job, replica)] * min(free, replica.config.replicas * replica.config.tp)
    batch = _batch_bytes(job)
    rest = HostMemory(
        batches=batch * (1 + run.rollout.max_staleness) * has_driver,  # with the rollouts that are drawn ahead
        object_store=batch,  # with one DP rank, every node gets it all
        export=min(places * SHARD_BYTES, element_bytes(run) * job.policy.model.total),
        processes=_process(job) * (1 + has_driver) + job.engine_bytes() * is_cpu,  # Ray's own, and the driver's
    )
    return HostMemory(*map(sum, zip(*parts, rest, strict=True)))


def _process(job: Job) -> int:
    return _CPU_PROCESS if job.run.device == "cpu" else _GPU_PROCESS


def _of_rank(job: Job, group: Group, stage: int) -> HostMemory:
    held, servers = group.on_device(stage), job.run.rollout.sglang if job.samples and group.name == "policy" else None
    sent = 0
    if servers and servers.delta:  # the servers in urls may hold FP8 too, which is less
        entry = 1 if job.replica and job.replica.layout.fp8 else element_bytes(job.run)
        sent = int(_DELTA_PEAK * entry * group.model.total / group.config.parallel.world_size)
    return HostMemory(
        offloaded=group.on_host(stage),
        parked=held.resident - held.gradients if servers and servers.colocate else 0,  # zero gradients need no copy
        delta=sent,
        processes=_process(job) + sum(held) * (job.run.device == "cpu"),
        snapshot=group.snapshot_bytes(stage),
    )


def _of_server_gpu(job: Job, replica: Replica) -> HostMemory:
    """SGLang keeps the routes of every token that its cache could hold, in 4 bytes each."""
    tokens = 0 if job.run.device == "cpu" else replica.cache.tokens
    return HostMemory(
        parked=replica.weight_bytes if replica.config.flags.get("enable_weights_cpu_backup") else 0,
        processes=_process(job) + 4 * tokens * _routes_of_token(job),
    )


def route_bytes(job: Job) -> int:
    """Of a step's samples, if all have the greatest length. A prompt has routes too."""
    return _step_tokens(job) * _routes_of_token(job) * (1 if job.policy.model.family.experts <= 256 else 2)


def _routes_of_token(job: Job) -> int:
    family = job.policy.model.family
    return len(family.sparse_layers) * family.top_k if job.samples and job.run.wants_routes else 0


def _batch_bytes(job: Job) -> int:
    """A teacher in a group of its own sends its hidden states through the driver."""
    run, teacher = job.run, job.policy.teacher
    travels = job.policy.teacher_layers == "nowhere" and "teacher" in job.loss.requires
    hidden = element_bytes(run) * teacher.family.hf.hidden_size if teacher and travels else 0
    return route_bytes(job) + _step_tokens(job) * (_TOKEN_BYTES + hidden)


def _step_tokens(job: Job) -> int:
    return job.run.rollout.prompts_per_step * job.run.rollout.samples_per_prompt * job.longest_sample
