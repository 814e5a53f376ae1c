"""Everything in a run's config that would stop it, found at once."""

from collections.abc import Callable, Iterator

from megatron_rl.bridges.layout import check_layout
from megatron_rl.config import MoEConfig
from megatron_rl.errors import InputError
from megatron_rl.plan.groups import Group
from megatron_rl.plan.job import Job
from megatron_rl.trainer.learner import check_signals
from megatron_rl.trainer.plugins import build_loss


def problems(job: Job) -> Iterator[str]:
    run, hardware = job.run, job.hardware
    for group in job.groups:
        yield from layout_problems(job, group)
    if run.rollout.max_new_tokens >= run.packing.max_tokens * run.parallel.cp and run.steps:
        yield (
            f"rollout.max_new_tokens={run.rollout.max_new_tokens} leaves no room for a prompt in packing.max_tokens="
            f"{run.packing.max_tokens} x parallel.cp={run.parallel.cp}. Raise one of those two."
        )
    if not job.policy.model.family.experts and (run.rollout.replay_routes or run.moe != MoEConfig()):
        yield f"{run.model.path} has no experts. Remove rollout.replay_routes and the moe options."
    if run.steps:  # whether there is a reward depends on the prompt file, which is not read
        yield from _lines(lambda: check_signals(run, build_loss(run.loss), has_reward=True))
    if run.device != "cpu" and hardware.nodes is not None and job.nodes > hardware.nodes:
        yield f"The run needs {job.gpus} GPUs, but there are {hardware.nodes} nodes of {hardware.gpus_per_node}."


def layout_problems(job: Job, group: Group) -> Iterator[str]:
    parallel, per_node = group.config.parallel, job.hardware.gpus_per_node
    found = _lines(lambda: check_layout(parallel, group.model.family))
    if group.config.device != "cpu" and job.nodes > 1:
        found += [
            f"parallel.{option}={size} does not divide the {per_node} GPUs of a node, so a group would span two."
            for option, size in (("tp", parallel.tp), ("etp", parallel.etp))
            if per_node % size
        ]
    yield from (line if group.name == "policy" else f"For the {group.name}, {line}" for line in found)
    if (teacher := group.teacher) and group.teacher_layers != "nowhere":
        theirs = parallel if teacher.family.experts else parallel.model_copy(update={"ep": 1, "etp": 1})
        yield from (f"For the teacher, {line}" for line in _lines(lambda: check_layout(theirs, teacher.family)))


def _lines(check: Callable[[], None]) -> list[str]:
    try:
        check()
    except InputError as error:
        return str(error).splitlines()
    return []
