"""Everything in a run's config that would stop it, found at once."""

import logging
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from megatron_rl.bridges.layout import check_layout
from megatron_rl.bridges.worker_options import check_options, teacher_config
from megatron_rl.config import MoEConfig
from megatron_rl.errors import InputError, RolloutError
from megatron_rl.kernels.exact_coverage import check_coverage
from megatron_rl.plan.groups import Group
from megatron_rl.plan.job import Job
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.signals import check_budget, check_signals

_LOG = logging.getLogger(__name__)
_ASK_SECONDS = 5.0


def problems(job: Job) -> Iterator[str]:
    """Apart from those of the rollout servers."""
    run, hardware = job.run, job.hardware
    for group in job.groups:
        yield from layout_problems(job, group)
    yield from _lines(lambda: check_budget(run))
    if not job.policy.model.family.experts and (run.rollout.replay_routes is True or run.moe != MoEConfig()):
        yield f"{run.model.path} has no experts. Remove rollout.replay_routes and the moe options."
    if run.steps:  # whether there is a reward depends on the prompt file, which is not read
        yield from _lines(lambda: check_signals(run, job.loss, has_reward=True))
    if run.device != "cpu" and hardware.nodes is not None and job.nodes > hardware.nodes:
        yield f"The run needs {job.gpus} GPUs, but there are {hardware.nodes} nodes of {hardware.gpus_per_node}."


def layout_problems(job: Job, group: Group) -> Iterator[str]:
    parallel, per_node = group.config.parallel, job.hardware.gpus_per_node
    found = _lines(lambda: check_layout(parallel, group.model.family))
    found += _lines(lambda: check_options(group.config, group.model.family))
    if group.config.needs_exact_kernels:
        found += _lines(lambda: check_coverage(group.model.family.whole_config, group.config))
    if group.config.device != "cpu" and job.nodes > 1:
        found += [
            f"parallel.{option}={size} does not divide the {per_node} GPUs of a node, so a group would span two."
            for option, size in (("tp", parallel.tp), ("etp", parallel.etp))
            if per_node % size
        ]
    yield from (line if group.name == "policy" else f"For the {group.name}, {line}" for line in found)
    if (teacher := group.teacher) and group.teacher_layers != "nowhere":
        yield from (f"For the teacher, {line}" for line in _lines(lambda: teacher_config(group.config, teacher.family)))


def server_problems(job: Job) -> Iterator[str]:
    refused = _engine_problems(job.run) if job.samples else []
    yield from refused
    if (replica := job.replica) is None:
        return
    servers, per_node, ranks = replica.config, job.hardware.gpus_per_node, job.run.parallel.world_size
    yield from () if refused else replica.layout_problems()  # what a refused server would hold is not known
    if servers.colocate and (gpus := servers.replicas * servers.tp) > ranks:
        yield f"rollout.sglang has replicas x tp = {gpus} GPUs, but the policy has {ranks} to share."
    if job.run.device == "cpu":
        return
    if (tp := servers.tp) > per_node and tp % per_node:
        yield f"A server that spans nodes takes them whole. Make rollout.sglang.tp={tp} a multiple of {per_node}."
    elif tp < per_node and job.nodes > 1 and per_node % tp:
        yield f"rollout.sglang.tp={tp} does not divide the {per_node} GPUs of a node, so a server would span two."
    yield from () if refused else replica.memory_problems(job.longest_sequence)


def _engine_problems(run: RunConfig) -> list[str]:
    """A run may be planned before its servers are up, or from where they cannot be reached."""
    urls = run.rollout.sglang.urls if run.rollout.sglang else []
    if placeholder := next((url for url in urls if urlsplit(url).netloc.split(":")[0].endswith(".invalid")), None):
        reason = f"{placeholder} is a placeholder."  # that domain is reserved, and never resolves
    else:
        try:
            exact = run.true_on_policy
            return _lines(lambda: run.rollout.check_engine(run.model.path, _ASK_SECONDS, true_on_policy=exact))
        except RolloutError as error:
            reason = str(error)
    _LOG.warning("The servers in rollout.sglang.urls were not checked: %s The run checks them when it starts.", reason)
    return []


def _lines(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except InputError as error:
        return str(error).splitlines()
    return []
