"""One advantage per sample, from its group's rewards. Groups come from explicit ids, never from places in the batch.

The samples of a group that share an id in `episodes` are one attempt. It counts once in the group's baseline, with the
mean of their rewards, and each sample's own reward is then compared with that baseline.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from megatron_rl.errors import InputError
from megatron_rl.sample import group_id


def group_advantages(
    rewards: Iterable[float],
    groups: Iterable[Hashable],
    *,
    normalize: bool = True,
    eps: float = 1e-6,
    episodes: Iterable[Hashable] | None = None,
) -> list[float]:
    """Return GRPO's advantages: each reward less its group's mean, over the group's sample deviation plus `eps`.

    A group whose rewards are all equal, or that has one member, gets exactly 0. `normalize=False` leaves out the
    division, as Dr. GRPO does.
    """
    advantages, found = _grouped(rewards, groups, episodes)
    for indices, own, attempt, means in found:
        if own.min() < own.max():
            # Without the variance within episodes, equal means would leave their samples divided by `eps` alone.
            within = (np.bincount(attempt, (own - means[attempt]) ** 2) / np.bincount(attempt)).mean()
            deviation = np.sqrt((means.var(ddof=1) if len(means) > 1 else 0) + within)
            advantages[indices] = (own - means.mean()) / (deviation + eps if normalize else 1)
    return advantages.tolist()


def rloo_advantages(
    rewards: Iterable[float], groups: Iterable[Hashable], *, episodes: Iterable[Hashable] | None = None
) -> list[float]:
    """Return each reward less the mean of the others in its group. A group of one has no baseline, and gets 0."""
    advantages, found = _grouped(rewards, groups, episodes)
    for indices, own, attempt, means in found:
        if own.min() < own.max() and len(means) > 1:
            advantages[indices] = own - (means.sum() - means[attempt]) / (len(means) - 1)
    return advantages.tolist()


def opmd_advantages(
    rewards: Iterable[float],
    groups: Iterable[Hashable],
    *,
    baseline: Literal["mean", "logavgexp"] = "mean",
    tau: float = 1.0,
    episodes: Iterable[Hashable] | None = None,
) -> list[float]:
    """Return each reward less its group's mean, or less `tau * log(mean(exp(reward / tau)))`.

    A group of one has a baseline of 0.
    """
    if baseline not in ("mean", "logavgexp") or (baseline == "logavgexp" and not tau > 0):
        raise InputError(f"baseline={baseline!r} must be 'mean', or 'logavgexp' with a positive tau, not tau={tau}.")
    advantages, found = _grouped(rewards, groups, episodes)
    for indices, own, _, means in found:
        gaps = means - means.max()  # exactly 0 where the rewards are equal
        below_best = gaps.mean() if baseline == "mean" else tau * np.log(np.exp(gaps / tau).mean())
        advantages[indices] = own - means.max() - below_best if len(means) > 1 else own
    return advantages.tolist()


def per_group(
    estimator: Callable[[np.ndarray], Any],
    rewards: Iterable[float],
    groups: Iterable[Hashable],
    episodes: Iterable[Hashable],
) -> list[float]:
    """Call `estimator` on each group, with one reward for each episode, and give each sample its episode's result."""
    advantages, found = _grouped(rewards, groups, episodes)
    for indices, _, attempt, means in found:
        if (result := np.asarray(estimator(means), dtype=np.float64)).shape != means.shape:
            raise InputError(f"The function gave shape {list(result.shape)} for a group of {len(means)} episodes.")
        advantages[indices] = result[attempt]
    return advantages.tolist()


class _Group(NamedTuple):
    indices: list[int]
    rewards: np.ndarray  # [samples], in float64
    attempt: np.ndarray  # [samples], as places in `means`
    means: np.ndarray  # [attempts]


def _grouped(
    rewards: Iterable[float], groups: Iterable[Hashable], episodes: Iterable[Hashable] | None
) -> tuple[np.ndarray, list[_Group]]:
    """Return a zero for each sample, and the groups."""
    values, ids = np.array([float(reward) for reward in rewards]), [group_id(group) for group in groups]
    attempts = range(len(values)) if episodes is None else [group_id(episode) for episode in episodes]
    for name, given in (("group", ids), ("episode", attempts)):
        if len(values) != len(given):
            raise InputError(f"There are {len(values)} rewards but {len(given)} {name} ids.")
    members = defaultdict(list)
    for index, group in enumerate(ids):
        if not np.isfinite(values[index]):
            raise InputError(f"rewards[{index}] is {values[index]}. Rewards must be finite.")
        for name, given_id in (("group", group), ("episode", attempts[index])):
            if given_id is None:
                raise InputError(f"{name}s[{index}] is None. Give every sample the id of its {name}.")
        members[group].append(index)
    found = []
    for indices in members.values():
        places: dict[Hashable, int] = {}
        own, attempt = values[indices], np.array([places.setdefault(attempts[at], len(places)) for at in indices])
        first = own[np.unique(attempt, return_index=True)[1]]  # from which equal rewards have an exact mean
        means = first + np.bincount(attempt, own - first[attempt]) / np.bincount(attempt)
        found.append(_Group(indices, own, attempt, means))
    return np.zeros_like(values), found
