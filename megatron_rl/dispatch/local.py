"""Local inputs: each DP rank plans the share that it was passed, and gets that share's results.

No sample leaves its rank here. The ranks exchange counts and summaries, and every refusal is raised on all of them. The
whole call is the shares one after another, in the order of the DP ranks.
"""

import pickle
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from megatron_rl.dispatch.agreement import fingerprint
from megatron_rl.dispatch.modes import Call, Collect, DispatchSamples, Request, World
from megatron_rl.errors import InputError
from megatron_rl.garbage import without_collections
from megatron_rl.losses.base import LossBase, check_declarations
from megatron_rl.packing.plan import Planner, RankBatch, Summary, with_filler
from megatron_rl.packing.validate import check_samples
from megatron_rl.ranks import ParallelInfo, broadcast, gather, peer_group, together


class _Contents(NamedTuple):
    """What a rank tells the others of its share before it plans.

    Attributes:
        fingerprint: 0 if the rank has no peers to compare it with.
        groups: The pickled ids of the groups that the loss needs whole.
    """

    samples: int
    fingerprint: int
    groups: bytes


@without_collections()
def plan_share(dispatch: DispatchSamples, world: World, info: ParallelInfo, call: Call) -> RankBatch:
    """A collective."""
    with together():
        samples, loss, read_all = request = dispatch.request(world, call)
        contents = _describe(request, world, info)
    everyones = gather(contents)
    _check_peers(everyones, world)
    _check_groups(_per_dp_rank(everyones, world), loss)  # before the loss's own check, which would see half a group
    with together():
        planner = Planner(
            samples, loss, world.config, world.costs, read_all=read_all, may_skip=dispatch.may_skip, is_share=True
        )
        [batch] = planner.cut(1)
    plans = _per_dp_rank(gather((batch.summary, len(batch.micro_batches), len(batch.teacher_micro_batches))), world)
    summaries, counts, teacher_counts = zip(*plans, strict=True)
    summary, count = _merge(summaries, loss), max(counts)
    return replace(
        batch,
        indices=[summary.starts[info.dp_rank] + at for at in batch.indices],
        # Expert and FSDP ranks wait for each other in every micro-batch, so small ones are quicker than filler.
        micro_batches=batch.micro_batches if len(batch.micro_batches) == count else planner.spread(count),
        teacher_micro_batches=with_filler(batch.teacher_micro_batches, max(teacher_counts)),
        summary=summary,
    )


def collect_share(collect: Collect, world: World, info: ParallelInfo, calls: Sequence[Call], result: Any) -> Any:
    """Give the results for a share to the peers that passed it, and to no other rank. A collective."""
    with together():
        merged = collect.merge(world, calls, {info.rank: result}) if collect.sends(info) else None
    if info.world_size == info.dp_size:
        return merged
    peers = [world.peers(dp_rank) for dp_rank in range(info.dp_size)]
    [source] = (rank for rank in peers[info.dp_rank] if collect.sends(world.ranks[rank]))
    return broadcast(merged, peer_group(peers), source)


def _describe(request: Request, world: World, info: ParallelInfo) -> _Contents:
    samples, loss, _ = request
    if not isinstance(samples, list | tuple) or samples:
        check_samples(samples, world.costs.vocab_size, world.costs.placeholders)
    if loss is not None:
        check_declarations(loss)
    grouped = samples if loss is not None and loss.whole_groups and info.holds_output and info.dp_size > 1 else ()
    groups = _pickled(list(dict.fromkeys(sample.group for sample in grouped if sample.group is not None)))
    return _Contents(len(samples), fingerprint(samples) if info.world_size > info.dp_size else 0, groups)


def _pickled(groups: list[Hashable]) -> bytes:
    """An id that does not equal its copy would hide that two ranks have its group."""
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        if pickle.loads(pickled := pickle.dumps(groups)) == groups:
            return pickled
    raise InputError(f"The ranks cannot compare their group ids, {groups!r:.80}. Use numbers, strings or tuples.")


def _per_dp_rank(values: Sequence[Any], world: World) -> list[Any]:
    holders = sorted((info.dp_rank, info.rank) for info in world.ranks if info.holds_output)
    return [values[rank] for _, rank in holders]


def _check_peers(everyones: Sequence[_Contents], world: World) -> None:
    firsts: dict[int, int] = {}
    for info, own in zip(world.ranks, everyones, strict=True):
        other = everyones[first := firsts.setdefault(info.dp_rank, info.rank)]
        if (own.samples, own.fingerprint) != (other.samples, other.fingerprint):
            raise InputError(
                f"Ranks {first} and {info.rank} passed different samples ({other.samples} and {own.samples} of them), "
                f"but both belong to DP rank {info.dp_rank}. Choose a rank's share by worker.parallel_info.dp_rank."
            )
    if not any(contents.samples for contents in everyones):
        raise InputError("samples is empty on every rank. Pass at least one sample on some DP rank.")


def _check_groups(shares: Sequence[_Contents], loss: LossBase | None) -> None:
    owners: dict[Hashable, int] = {}
    for dp_rank, share in enumerate(shares):
        for group in pickle.loads(share.groups):
            if (owner := owners.setdefault(group, dp_rank)) != dp_rank:
                raise InputError(
                    f"{type(loss).__name__} needs whole groups, but DP ranks {owner} and {dp_rank} both have samples "
                    f"of group {group!r}. Give each group to one DP rank. If these are two groups, give them two ids, "
                    "such as (dp_rank, id)."
                )


def _merge(shares: Sequence[Summary], loss: LossBase | None) -> Summary:
    (first_rank, first), *others = [(dp_rank, share) for dp_rank, share in enumerate(shares) if share.samples]
    for dp_rank, share in others:
        if share.has_routes != first.has_routes:
            have, lack = (first_rank, dp_rank) if first.has_routes else (dp_rank, first_rank)
            raise InputError(
                f"DP rank {have}'s samples have routed_experts, but DP rank {lack}'s do not. Give all samples or none."
            )
        if loss is not None and "teacher" in loss.requires and share.teacher_data != first.teacher_data:
            kinds = [one.teacher_data or "no teacher data" for one in (first, share)]
            raise InputError(
                f"{type(loss).__name__} needs one kind: DP rank {first_rank}'s samples have {kinds[0]}, "
                f"but DP rank {dp_rank}'s have {kinds[1]}."
            )
    *starts, total = accumulate((share.samples for share in shares), initial=0)
    versions: dict[int, int] = {}
    for start, share in zip(starts, shares, strict=True):
        for version, index in share.on_policy_versions.items():
            versions.setdefault(version, start + index)
    return Summary(
        samples=total,
        trained_tokens=sum(share.trained_tokens for share in shares),
        skipped_samples=sum(share.skipped_samples for share in shares),
        complete=all(share.complete for share in shares),
        missing=frozenset().union(*(share.missing for share in shares)),
        on_policy_versions=versions,
        teacher_data=first.teacher_data,
        teacher_prompts=sum(share.teacher_prompts for share in shares),
        has_routes=first.has_routes,
        read_all=first.read_all,
        starts=tuple(starts),
    )
