"""Plan one call: check the samples, and cut them into one batch per DP rank.

Every sample is in exactly one batch. Samples that add no gradient are in no micro-batch, but they are in the counts.
"""

import math
from bisect import bisect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_rl.config import WorkerConfig
from megatron_rl.errors import InputError
from megatron_rl.garbage import without_collections
from megatron_rl.losses.base import LossBase
from megatron_rl.packing.balance import Schedule, balance
from megatron_rl.packing.bundles import Bundler
from megatron_rl.packing.tree import Reading
from megatron_rl.packing.validate import (
    Routers,
    carried_teacher_data,
    check_loss_inputs,
    check_positions,
    check_route_shapes,
    check_samples,
)
from megatron_rl.sample import Sample


@dataclass(frozen=True)
class ModelCosts:
    """What planning needs to know of a model. Costs are relative to one token's pass through the linear layers.

    Attributes:
        enough_tokens: Beyond this many on a CP rank, a micro-batch is slower than two.
        windows: For the layers in which a query sees only so many keys: that number, and the cost of each pair.
        placeholders: The token ids that stand for images and the like, which no prompt may have.
    """

    vocab_size: int
    attention_pair: float
    head_token: float
    routers: Routers | None = None
    shares_prefixes: bool = True
    enough_tokens: float = math.inf
    longest_sample: float = math.inf
    windows: tuple[tuple[int, float], ...] = ()
    placeholders: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Summary:
    """Facts about the whole call, the same on every rank.

    Attributes:
        complete: Whether every sample with a trained token is in a micro-batch.
        missing: Fields that the loss requires and that some sample lacks, which the worker must compute.
        on_policy_versions: For each weight version among the samples without `old_logprobs`, the first such sample.
        teacher_data: The field in which the samples carry a teacher's outputs, if they do.
        teacher_prompts: How many samples have a `teacher_prompt`.
        read_all: Whether the model reads untrained tokens at the end of a response too, so that they get routes.
        starts: With local inputs, the index of each DP rank's first sample.
    """

    samples: int
    trained_tokens: int
    skipped_samples: int
    complete: bool
    missing: frozenset[str]
    on_policy_versions: dict[int, int]
    teacher_data: str | None
    teacher_prompts: int
    has_routes: bool
    read_all: bool
    starts: tuple[int, ...] = ()

    def name(self, index: int) -> str:
        """Return what a message that every rank raises calls the sample with this index."""
        if not self.starts:
            return f"samples[{index}]"
        rank = bisect(self.starts, index) - 1
        return f"DP rank {rank}'s samples[{index - self.starts[rank]}]"


@dataclass(frozen=True, eq=False)
class RankBatch(Sequence[Sample]):
    """One DP rank's samples, as a sequence, with how to run them.

    Attributes:
        indices: Each sample's place in the whole call. Local shares follow each other in the order of the DP ranks.
        micro_batches: Places in this batch. An empty one is filler.
        teacher_micro_batches: The same samples, packed by their lengths with `teacher_prompt`.
        loss: The loss that the plan was made for, if any.
    """

    samples: list[Sample]
    indices: list[int]
    micro_batches: list[list[int]]
    teacher_micro_batches: list[list[int]]
    summary: Summary
    loss: LossBase | None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[index]

    @property
    def places(self) -> Sequence[int]:
        """Each sample's place in the list that this rank was passed, for a message that names the rank."""
        return range(len(self)) if self.summary.starts else self.indices

    def for_teacher(self) -> "RankBatch":
        return replace(self, samples=list(map(_teacher_view, self)), micro_batches=self.teacher_micro_batches)


@without_collections()
def plan(
    samples: Sequence[Sample],
    loss: LossBase | None,
    config: WorkerConfig,
    costs: ModelCosts,
    *,
    read_all: bool = False,
    may_skip: bool = True,
) -> list[RankBatch]:
    check_samples(samples, costs.vocab_size, costs.placeholders)
    return Planner(samples, loss, config, costs, read_all=read_all, may_skip=may_skip).cut(config.parallel.dp)


class Planner:
    """Samples that have passed `check_samples`, with which of them must run, and which must run together.

    Args:
        may_skip: Leave out the samples that add no gradient.
        is_share: These are one DP rank's local inputs, and not the whole call.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        loss: LossBase | None,
        config: WorkerConfig,
        costs: ModelCosts,
        *,
        read_all: bool,
        may_skip: bool,
        is_share: bool = False,
    ) -> None:
        self._samples, self._loss, self._config, self._costs = samples, loss, config, costs
        check_route_shapes(samples, costs.routers, config.backend)
        if costs.longest_sample < math.inf:
            check_positions(enumerate(samples), costs.longest_sample, "model")
        if loss is not None and samples:
            check_loss_inputs(samples, loss, is_share=is_share)
        readings, capacity = [], _capacity(config)
        for index, sample in enumerate(samples):
            readings.append(Reading.of(sample, read_all))
            for prompt, note in ((sample.prompt, ""), (sample.teacher_prompt, " with its teacher_prompt")):
                if prompt is not None and (length := prompt.numel() + sample.response.numel()) > capacity:
                    raise InputError(f"samples[{index}] has {length} tokens{note}, over {_budget(config)}")

        may_skip = may_skip and not (config.moe.aux_loss_coef or (loss is not None and loss._prepares))
        sets = _sets_to_run(samples, readings, loss, read_all, may_skip)
        self._bundler = bundler = _bundler(readings, sets, config, costs)
        for atom in bundler.atoms:
            if atom.tokens > bundler.capacity:
                members = bundler.samples(atom)
                raise InputError(
                    f"{type(loss).__name__} keeps group {samples[members[0]].group!r} (samples{members}) in one "
                    f"micro-batch, but its {atom.tokens} tokens are over {_budget(config)}"
                )
        self._idle = sorted(set(range(len(samples))).difference(*sets))
        self._summary = _summarize(samples, readings, loss, self._idle, read_all)

    def cut(self, ranks: int) -> list[RankBatch]:
        samples, loss, summary = self._samples, self._loss, self._summary
        schedule = teacher_schedule = _balance(self._bundler, ranks, self._config, self._costs)
        # The teacher takes no routes, so with them too its prefix tree is another.
        if summary.teacher_prompts or (summary.has_routes and loss is not None and "teacher" in loss.requires):
            views = [Reading.of(_teacher_view(sample), summary.read_all) for sample in samples]
            teacher_schedule = _repack(views, schedule, self._config, self._costs)

        batches = []
        for rank, both in enumerate(zip(schedule, teacher_schedule, strict=True)):
            indices = sorted([index for members in both[0] for index in members] + self._idle[rank::ranks])
            place = {index: at for at, index in enumerate(indices)}
            own, teachers = ([[place[index] for index in members] for members in packs] for packs in both)
            batches.append(RankBatch([samples[index] for index in indices], indices, own, teachers, summary, loss))
        return batches

    def spread(self, count: int) -> list[list[int]]:
        """Return `count` micro-batches of like cost for one rank. `cut(1)` must not have needed more."""
        enough = self._costs.enough_tokens * self._config.parallel.cp
        return with_filler(balance(self._bundler, ranks=1, multiple=count, enough=enough)[0], count)


def with_filler(micro_batches: list[list[int]], count: int) -> list[list[int]]:
    return micro_batches + [[] for _ in range(count - len(micro_batches))]


def _sets_to_run(
    samples: Sequence[Sample], readings: list[Reading], loss: LossBase | None, read_all: bool, may_skip: bool
) -> list[list[int]]:
    """Return the smallest sets of samples that must run together, leaving out those that need not run."""
    sets: dict[Hashable, list[int]] = {}
    needed: set[Hashable] = set()
    by_group = loss is not None and loss.whole_groups
    for index, sample in enumerate(samples):
        if len(sample.response) if read_all else readings[index].targets:
            sets.setdefault(key := sample.group if by_group else index, []).append(index)
            if key not in needed and (loss is None or not may_skip or not loss.adds_no_gradient(sample)):
                needed.add(key)
    return [members for key, members in sets.items() if key in needed]


def _capacity(config: WorkerConfig) -> int:
    return config.packing.max_tokens * config.parallel.cp


def _budget(config: WorkerConfig) -> str:
    return (
        f"the budget of {_capacity(config)} (packing.max_tokens={config.packing.max_tokens} x "
        f"parallel.cp={config.parallel.cp}). Raise one of the two."
    )


def _balance(bundler: Bundler, ranks: int, config: WorkerConfig, costs: ModelCosts) -> Schedule:
    parallel = config.parallel
    multiple = parallel.pp if parallel.vpp > 1 else 1  # the interleaved schedule runs groups of `pp` micro-batches
    return balance(bundler, ranks=ranks, multiple=multiple, enough=costs.enough_tokens * parallel.cp)


def _bundler(readings: list[Reading], sets: list[list[int]], config: WorkerConfig, costs: ModelCosts) -> Bundler:
    share = config.packing.share_prefixes and costs.shares_prefixes
    return Bundler(readings, sets, share, _capacity(config), costs.attention_pair, costs.head_token, costs.windows)


def _teacher_view(sample: Sample) -> Sample:
    prompt = sample.prompt if sample.teacher_prompt is None else sample.teacher_prompt
    return Sample(prompt=prompt, response=sample.response, loss_mask=sample.loss_mask)


def _repack(readings: list[Reading], schedule: Schedule, config: WorkerConfig, costs: ModelCosts) -> Schedule:
    """Pack each rank's samples again. They stay on their rank, which needs the teacher's outputs."""
    repacked = []
    for micro_batches in schedule:
        sets = [[index] for members in micro_batches for index in members]
        repacked += _balance(_bundler(readings, sets, config, costs), 1, config, costs)
    count = max(map(len, repacked))
    return [with_filler(mine, count) for mine in repacked]


def _summarize(
    samples: Sequence[Sample], readings: list[Reading], loss: LossBase | None, idle: list[int], read_all: bool
) -> Summary:
    versions: dict[int, int] = {}
    for index, sample in enumerate(samples):
        if sample.old_logprobs is None and sample.weight_version is not None:
            versions.setdefault(sample.weight_version, index)
    required = loss.requires if loss is not None else ()
    return Summary(
        samples=len(samples),
        trained_tokens=sum(reading.targets for reading in readings),
        skipped_samples=len(idle),
        complete=not any(readings[index].targets for index in idle),
        missing=frozenset(name for name in required if any(vars(sample).get(name, 0) is None for sample in samples)),
        on_policy_versions=versions,
        has_routes=bool(samples) and samples[0].routed_experts is not None,
        read_all=read_all,
        teacher_data=carried_teacher_data(samples[0]) if samples else None,
        teacher_prompts=sum(sample.teacher_prompt is not None for sample in samples),
    )
