"""Print a run's plan."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_rl.bridges.layout import chunk_layers
from megatron_rl.errors import InputError
from megatron_rl.plan.checks import problems, server_problems
from megatron_rl.plan.groups import Group, RankMemory
from megatron_rl.plan.host import background_option, fits_host, on_fullest_node, route_bytes
from megatron_rl.plan.job import RESERVE, Hardware, Job
from megatron_rl.plan.samplers import GIB
from megatron_rl.plan.search import fitting_layouts, fitting_sampler
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.signals import learns_from_pairs

_HOST_PARTS = {
    "offloaded": "offloaded optimizer and teacher",
    "parked": "parked while the samplers run",
    "delta": "last weights sent, for deltas",
    "batches": "driver's samples and routes",
    "object_store": "Ray's object store",
    "export": "files being exported",
    "processes": "processes",
    "snapshot": "snapshot of a background save",
}


def print_plan(run: RunConfig, hardware: Hardware) -> bool:
    """Return whether the estimate fits the hardware. Raise one error with everything that would stop the run."""
    job = Job.read(run, hardware)
    of_servers = list(server_problems(job))
    if found := [*problems(job), *of_servers]:
        # No layout of the policy mends a launched server.
        offers = _sampler_offer(job) if of_servers and job.replica else _layouts(job)
        raise InputError("\n".join(["The run cannot start:", *(f"  {line}" for line in found), *offers]))
    groups = (line for group in job.groups for line in _group(group))
    print(*groups, _batch(job), *_sampler(job), *_phases(job), *_host(job), sep="\n")
    if run.device == "cpu":
        return fits_host(job)
    over = [phase.name for phase in job.phases() if not job.fits(phase)]
    verdict = f"does NOT fit ({', '.join(over)})" if over else "fits"
    print(
        f"The run takes {_counted(job.gpus, 'GPU')} on {_counted(job.nodes, 'node')}. By this estimate it "
        f"{verdict} in {hardware.gpu_gib:g} GiB a GPU, with {RESERVE // GIB} GiB left for CUDA and NCCL.",
        *_layouts(job),
        sep="\n",
    )
    return not over and fits_host(job)


def _group(group: Group) -> Iterator[str]:
    parallel = group.config.parallel
    sizes = " x ".join(f"{axis}={getattr(parallel, axis)}" for axis in ("tp", "pp", "cp", "dp"))
    experts = f", with ep={parallel.ep} and etp={parallel.etp}" if group.model.family.experts else ""
    chunks = chunk_layers(group.model.family, parallel.pp * parallel.vpp)
    yield f"The {group.name}, {group.config.model.path}, has {_size(group.model)}."
    if group.teacher and group.teacher_layers != "nowhere":
        yield f"The teacher shares its ranks, and has {_size(group.teacher)}."
    yield f"Ranks: {sizes} = {parallel.world_size}{experts}. Estimated GiB per rank in a step:"
    rows = [
        [stage, "+".join(map(str, chunks[stage :: parallel.pp])), *map(_gib, (*memory, sum(memory)))]
        for stage, memory in enumerate(map(group.on_device, group.stages))
    ]
    yield from _table(["stage", "layers", *RankMemory._fields, "total"], rows)


def _size(model: Any) -> str:
    unit, name = (1e9, "billion") if model.total >= 1e9 else (1e6, "million")
    active = f", {model.active / unit:.4g} {name} of them active" if model.family.experts else ""
    return f"{model.total / unit:.4g} {name} parameters{active}"


def _batch(job: Job) -> str:
    run, rollout = job.run, job.run.rollout
    samples, tokens = rollout.prompts_per_step * rollout.samples_per_prompt, run.token_budget
    if learns_from_pairs(run, job.loss):
        pairs = rollout.prompts_per_step
        return f"Each of {run.steps} steps takes {pairs} pairs, in micro-batches of up to {tokens} tokens."
    each = samples / run.updates_per_rollout
    text = (
        f"Each of {run.steps} rollouts draws {rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples "
        f"= {samples} responses of up to {run.max_response_tokens} tokens; an update takes {each:g} of them, or "
        f"{each / run.parallel.dp:g} per DP rank, in micro-batches of up to {tokens} tokens."
    )
    if routes := route_bytes(job):
        held = routes * (1 + rollout.max_staleness)  # the rollouts that are drawn ahead
        text += (
            f"\nWith their prompts they have up to {job.longest_sample} tokens. The driver holds up to {_gib(held)} "
            f"GiB of routes, and Ray's object store on its node up to {_gib(routes)} GiB more."
        )
    return text


def _sampler(job: Job) -> Iterator[str]:
    if (replica := job.replica) is None or job.run.device == "cpu":
        return
    run, rollout, servers, layout = job.run, job.run.rollout, replica.config, replica.layout
    nodes = -(-servers.tp // job.hardware.gpus_per_node)
    yield (
        f"\nSamplers: {_counted(servers.replicas, 'replica')} with tp={servers.tp}, ep={layout.ep} and attention_dp="
        f"{layout.attention_dp}, each on {_counted(nodes, 'node')}. A GPU holds {_gib(replica.weight_bytes)} GiB of "
        f"{'FP8' if layout.fp8 else run.model.dtype} weights and {_gib(replica.cache_bytes)} GiB of cache."
    )
    # Without a limit of their own, prompts are seldom near the longest that the token budget would let in.
    lacks_prompts = not (run.data.max_prompt_tokens or rollout.function) and rollout.max_new_tokens
    length = min(run.max_response_tokens, job.longest_sequence) if lacks_prompts else job.longest_sample
    sequences = -(-rollout.prompts_per_step // servers.replicas) * rollout.samples_per_prompt
    admitted = servers.max_requests * (1 if rollout.function else rollout.samples_per_prompt)
    at_once = min(replica.at_once(length), admitted)
    yield (
        f"A replica caches {layout.attention_dp * replica.cache.tokens:,} tokens, and a step may ask it for "
        f"{sequences * length:,}: {sequences} sequences of {length} tokens"
        f"{', besides their prompts' if lacks_prompts else ''}. It runs {at_once} of that length at once, so a step "
        f"needs up to {_counted(-(-sequences // at_once), 'wave')}."
    )


def _phases(job: Job) -> Iterator[str]:
    yield "\nEstimated peak GiB in each phase:"
    yield from _table(["phase", "per GPU"], [[phase.name, _gib(phase.gpu)] for phase in job.phases()])


def _host(job: Job) -> Iterator[str]:
    memory, given, option = on_fullest_node(job), job.hardware.host_gib, background_option(job.run)
    memory = memory._replace(snapshot=0) if option is False else memory
    yield "Estimated GiB of host memory on the fullest node:"
    rows = [[_HOST_PARTS[name], _gib(count)] for name, count in memory._asdict().items() if count]
    yield from _table(["part", "per node"], [*rows, ["total", _gib(sum(memory))]])
    least, roomy = math.ceil(memory.least_node(job.run) / GIB), math.ceil(memory.least_node_for_snapshot / GIB)
    if given is None:
        verdict = "Give --host-gib to check that."
    else:
        verdict = f"The run {'fits' if fits_host(job) else 'does NOT fit'} in {given:g} GiB."
    yield f"A node needs {least} GiB of host memory. {verdict}"
    if option != "auto":
        yield f"Saves {'run in the background' if option else 'block training'}, as checkpoint.background says."
    elif given is None:
        yield f"Saves run in the background on nodes with {roomy} GiB, and block training on smaller nodes."
    elif memory.least_node_for_snapshot <= given * GIB:
        yield f"Saves run in the background, which needs {roomy} GiB."
    else:
        yield f"Saves block training. To run in the background, they would need {roomy} GiB."


def _sampler_offer(job: Job) -> Iterator[str]:
    if job.run.device != "cpu" and (sampler := fitting_sampler(job)):
        yield f"\nThe smallest sampler that would start:\n  {' '.join(sampler)}"


def _layouts(job: Job) -> Iterator[str]:
    if job.run.device == "cpu":
        return
    if not (fits := fitting_layouts(job)):
        yield "No layout of the policy on up to 8 times its ranks would fit."
        return
    yield f"\nLayouts of the policy that would fit on {_counted(fits[0].ranks, 'GPU')}, least divided first:"
    yield from (f"  {_gib(fit.peak):>5} GiB  {' '.join(fit.overrides)}" for fit in fits)


def _gib(count: int) -> str:
    return f"{count / GIB:.1f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        yield "  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
    yield ""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
