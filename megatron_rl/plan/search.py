"""Find layouts of the policy, and of its samplers, that pass every check and fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

from megatron_rl.plan.checks import layout_problems, server_problems
from megatron_rl.plan.host import fits_host
from megatron_rl.plan.job import Job

_SHOWN = 5
_MOST_SERVER_GPUS = 128
_GROWTH = (1, 2, 4, 8)
# Each saves more memory than the last, and costs more time.
_SAVINGS: tuple[dict[str, dict[str, object]], ...] = (
    {},
    {"model": {"recompute": "full"}},
    {"model": {"recompute": "full"}, "optimizer": {"offload": True}},
)


class Fit(NamedTuple):
    overrides: list[str]
    ranks: int
    peak: int


def fitting_layouts(job: Job) -> list[Fit]:
    """Try the config's own number of ranks, then with savings, then more ranks. CP and VPP stay as they are."""
    for growth, savings in product(_GROWTH, _SAVINGS):
        if found := list(islice(_fitting(job, job.run.parallel.world_size * growth, savings), _SHOWN)):
            return found
    return []


def fitting_sampler(job: Job) -> list[str] | None:
    """Return overrides for the smallest replica that passes, on as many GPUs as the samplers have now if it can.

    Among those of one size, it is the one that holds the most sequences.
    """
    assert job.replica is not None
    servers, model = job.replica.config, job.policy.model
    for tp in (1 << power for power in range(_MOST_SERVER_GPUS.bit_length())):
        if model.total > tp * job.replica.static_bytes:  # even in FP8
            continue
        found = []
        for attention_dp in _divisors(tp) if model.family.experts else [1]:
            sizes = {"replicas": max(servers.replicas * servers.tp // tp, 1), "tp": tp}
            sizes |= {"ep": math.gcd(tp, model.family.experts or 1), "attention_dp": attention_dp}
            replica = replace(job.replica, config=servers.model_copy(update=sizes))
            rollout = job.run.rollout.model_copy(update={"sglang": replica.config})
            trial = replace(job, run=job.run.model_copy(update={"rollout": rollout}), replica=replica)
            if not any(server_problems(trial)):
                found.append((replica.at_once(job.longest_sequence), sizes))
        if found:
            return [f"rollout.sglang.{key}={value}" for key, value in max(found, key=lambda one: one[0])[1].items()]
    return None


def _fitting(job: Job, ranks: int, savings: dict[str, dict[str, object]]) -> Iterator[Fit]:
    for layout in _layouts(job, ranks):
        group = job.policy.changed(parallel=layout, **savings)
        trial = replace(job, groups=[group, *job.groups[1:]])
        if any(layout_problems(trial, group)):
            continue
        if all(map(trial.fits, phases := list(trial.phases_of(group)))) and fits_host(trial):
            overrides = [
                f"{section}.{key}={str(value).lower()}"
                for section, values in {"parallel": layout, **savings}.items()
                for key, value in values.items()
                if key in ("tp", "pp", "dp", "ep") or value != getattr(getattr(job.run, section), key)
            ]
            yield Fit(overrides, ranks, max(phase.gpu for phase in phases))


def _layouts(job: Job, ranks: int) -> list[dict[str, object]]:
    """Those that cut the model least come first, and among them those whose experts stay within a node."""
    parallel, per_node = job.run.parallel, job.hardware.gpus_per_node
    if job.run.backend == "fsdp":
        return [{"dp": ranks}]
    family, rest = job.policy.model.family, ranks // parallel.cp
    sizes = [
        (tp, pp, ep)
        for tp, pp, ep in product(_divisors(per_node), _divisors(rest), _divisors(family.experts or 1))
        if rest % (tp * pp) == 0 and (job.run.moe.dispatcher != "allgather" or tp * parallel.cp % ep == 0)
        if ep > 1 or job.run.moe.dispatcher != "deepep"
    ]
    sizes.sort(key=lambda size: (size[1] * max(size[0], size[2] / per_node), size[0] * size[1], size[2]))
    return [{"tp": tp, "pp": pp, "dp": rest // (tp * pp), "ep": ep, "etp": 1} for tp, pp, ep in sizes]


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
