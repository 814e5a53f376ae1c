"""Print a run's plan."""

from collections.abc import Iterator, Sequence
from typing import Any

from megatron_rl.bridges.layout import chunk_layers
from megatron_rl.errors import InputError
from megatron_rl.plan.checks import problems
from megatron_rl.plan.groups import Group, RankMemory, read_groups
from megatron_rl.plan.job import GIB, RESERVE, Hardware, Job
from megatron_rl.plan.search import fitting_layouts
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.plugins import build_loss
from megatron_rl.trainer.signals import learns_from_pairs


def print_plan(run: RunConfig, hardware: Hardware) -> bool:
    """Return whether the estimate fits the GPUs. Raise one error with everything that would stop the run."""
    job = Job(run, read_groups(run), hardware)
    if found := list(problems(job)):
        raise InputError("\n".join(["The run cannot start:", *(f"  {line}" for line in found), *_layouts(job)]))
    print(*(line for group in job.groups for line in _group(group)), _batch(job), *_phases(job), sep="\n")
    if run.device == "cpu":
        return True
    over = [phase.name for phase in job.phases() if not job.fits(phase)]
    verdict = f"does NOT fit ({', '.join(over)})" if over else "fits"
    print(
        f"The run takes {_counted(job.gpus, 'GPU')} on {_counted(job.nodes, 'node')}. By this estimate it "
        f"{verdict} in {hardware.gpu_gib:g} GiB a GPU, with {RESERVE // GIB} GiB left for CUDA and NCCL.",
        *_layouts(job),
        sep="\n",
    )
    return not over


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
    run, rollout, family = job.run, job.run.rollout, job.policy.model.family
    samples, tokens = rollout.prompts_per_step * rollout.samples_per_prompt, run.token_budget
    if learns_from_pairs(run, build_loss(run.loss)):
        pairs = rollout.prompts_per_step
        return f"Each of {run.steps} steps takes {pairs} pairs, in micro-batches of up to {tokens} tokens."
    each = samples / run.updates_per_rollout
    text = (
        f"Each of {run.steps} rollouts draws {rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples "
        f"= {samples} responses of up to {run.max_response_tokens} tokens; an update takes {each:g} of them, or "
        f"{each / run.parallel.dp:g} per DP rank, in micro-batches of up to {tokens} tokens."
    )
    if rollout.wants_routes and family.experts:
        # A prompt has routes too. Only a rollout function makes a sample longer than one prompt and one response.
        prompt = None if rollout.function else run.data.max_prompt_tokens
        longest = min(tokens, (prompt or tokens) + run.max_response_tokens)
        routes = samples * longest * len(family.sparse_layers) * family.top_k * (1 if family.experts <= 256 else 2)
        held = routes * (1 + rollout.max_staleness)  # the rollouts that are drawn ahead
        text += (
            f"\nWith their prompts they have up to {longest} tokens. The driver holds up to {_gib(held)} GiB of "
            f"routes, and Ray's object store on its node up to {_gib(routes)} GiB more."
        )
    return text


def _phases(job: Job) -> Iterator[str]:
    yield "\nEstimated peak GiB in each phase:"
    rows = [[phase.name, _gib(phase.gpu), _gib(phase.host)] for phase in job.phases()]
    yield from _table(["phase", "per GPU", "host, per node"], rows)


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
