"""A node's host memory, and whether it has room for a background save's snapshot.

The parts add up, whatever phase each is for. torch keeps the pinned memory that it has once allocated, and a snapshot
lasts until its files are written.
"""

import logging
from typing import NamedTuple

from megatron_rl.dispatch.cluster import expected_device
from megatron_rl.plan.activations import element_bytes
from megatron_rl.plan.groups import Group, read_groups
from megatron_rl.plan.job import GIB, Hardware, Job
from megatron_rl.plan.nodes import used_nodes
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.plugins import build_loss

_LOG = logging.getLogger(__name__)
USABLE = 0.95  # above this share of a node's memory, Ray kills workers
SNAPSHOT_USABLE = 0.85  # a blocking save only costs time, so a snapshot must leave a margin for the estimate's errors
# Of a process that has loaded torch. With a GPU it also has CUDA's and NCCL's libraries and buffers: not measured.
_PROCESS = {"cpu": GIB // 2, "cuda": 4 * GIB}
_TOKEN_BYTES = 32  # a sample's id, mask, advantage and several log-probs


class HostMemory(NamedTuple):
    """Bytes on one node.

    Attributes:
        offloaded: The optimizer's state and a teacher's layers.
        parked: What leaves the GPUs while colocated servers generate, the ranks' and the servers'.
        delta: The weights as they were last sent.
        batches: The driver's samples, with their routes.
        processes: On a CPU, with all that they would keep on a GPU.
    """

    offloaded: int
    parked: int
    delta: int
    batches: int
    object_store: int
    processes: int
    snapshot: int

    @property
    def needed(self) -> int:
        return sum(self) - self.snapshot

    def fits(self, memory: float) -> bool:
        return self.needed <= USABLE * memory

    def fits_snapshot(self, memory: float) -> bool:
        return sum(self) <= SNAPSHOT_USABLE * memory


def has_room_for_snapshot(run: RunConfig) -> bool:
    """Whether the run may save in the background. Its Ray cluster and its workers must be up."""
    try:
        run = run.model_copy(update={"device": expected_device(run.device)})
        job = Job(run, read_groups(run), Hardware())
        return all(on_node(job, node.bundles, node.has_driver).fits_snapshot(node.memory) for node in used_nodes())
    except Exception as error:  # an estimate must not end a run that is already training
        _LOG.warning("Saves will block training, since the host memory could not be estimated: %r", error)
        return False


def on_node(job: Job, ranks: int, has_driver: bool) -> HostMemory:
    """For a node with up to this many ranks. They may be of any group and stage, so the fullest ranks count."""
    run, servers = job.run, job.run.rollout.sglang if job.samples else None
    is_cpu, colocates = run.device == "cpu", bool(servers and servers.colocate)
    process = _PROCESS["cpu" if is_cpu else "cuda"]

    def of_rank(group: Group, stage: int) -> HostMemory:
        held, is_policy = group.on_device(stage), group.name == "policy"
        return HostMemory(
            offloaded=group.on_host(stage),
            parked=(held.resident - held.gradients) * (is_policy and colocates),  # zero gradients need no copy
            delta=0,
            batches=0,
            object_store=0,
            processes=process + sum(held) * is_cpu,
            snapshot=group.snapshot_bytes(stage) if run.checkpoint else 0,
        )

    each = [
        of_stage
        for group in job.groups
        for of_stage in [of_rank(group, stage) for stage in group.stages]
        for _ in range(min(ranks, group.config.parallel.world_size // len(group.stages)))
    ]
    by_ranks = [sum(sorted(part, reverse=True)[:ranks]) for part in zip(*each, strict=True)] or [0] * 7
    memory, batch = HostMemory(*by_ranks), batch_bytes(job)
    others = process * (1 + has_driver)  # Ray's own, and the driver with its graders
    if servers and not servers.urls and (colocates or is_cpu):
        others += min(ranks, servers.replicas * servers.tp) * process
    return memory._replace(
        batches=batch * (1 + run.rollout.max_staleness) * has_driver,  # with the rollouts that are drawn ahead
        object_store=batch,  # with one DP rank, every node gets it all
        processes=memory.processes + others + (job.engine_bytes() if is_cpu and job.samples else 0),
    )


def route_bytes(job: Job) -> int:
    """Of a step's samples, if all have the greatest length. A prompt has routes too."""
    family = job.policy.model.family
    if not (job.samples and job.run.wants_routes and family.experts):
        return 0
    return _step_tokens(job) * len(family.sparse_layers) * family.top_k * (1 if family.experts <= 256 else 2)


def batch_bytes(job: Job) -> int:
    """A teacher in a group of its own sends its hidden states through the driver."""
    run, teacher = job.run, job.policy.teacher
    travels = teacher and job.policy.teacher_layers == "nowhere" and "teacher" in build_loss(run.loss).requires
    hidden = element_bytes(run) * teacher.family.hf.hidden_size if teacher and travels else 0
    return route_bytes(job) + _step_tokens(job) * (_TOKEN_BYTES + hidden)


def _step_tokens(job: Job) -> int:
    return job.run.rollout.prompts_per_step * job.run.rollout.samples_per_prompt * job.longest_sample
