"""Decide which samples share a micro-batch, and which DP rank runs it, from their sizes alone.

Every atom is placed exactly once, no micro-batch exceeds the capacity, and every rank gets the same number of
micro-batches. An empty micro-batch is filler. The result depends on nothing but the arguments.
"""

import heapq
import math
from bisect import insort
from collections.abc import Sequence

from megatron_rl.packing.bundles import Bundle, Bundler

# Stop dividing bundles once the busiest rank is this close to the mean.
_BALANCED = 1.01
# For successive attempts, as multiples of the mean: the load that a bundle may take a rank to, and its own cost.
_LIMITS = ((math.inf, math.inf), (1.1, math.inf), (1.005, math.inf), (1.005, 0.5), (1.005, 0.25))
# Smaller micro-batches are worth this multiple of the tokens: a short system prompt again, but not a group's prompt.
_CHEAP_CUT = 1.03
Schedule = list[list[list[int]]]  # for each rank, for each micro-batch, its samples


def balance(bundler: Bundler, *, ranks: int, multiple: int = 1, enough: float = math.inf) -> Schedule:
    """Each of the bundler's atoms must fit its capacity.

    Args:
        multiple: The number of micro-batches is a multiple of this.
        enough: Tokens that a rank's micro-batches have at most on average, as far as that repeats only short prefixes.
    """
    shares = [bundler.gather(share) for share in _share_out(bundler, bundler.gather(bundler.atoms), ranks)]
    tight = [bundler.squeeze(share) for share in shares]
    shares = [[part for bundle in share for part in _cut_cheaply(bundler, bundle, enough)] for share in shares]
    wanted = [min(len(share), math.ceil(sum(bundle.tokens for bundle in share) / enough)) for share in shares]
    count = -(-max(*map(len, tight), *wanted) // multiple) * multiple
    schedule = []
    for share, fewest in zip(shares, tight, strict=True):
        packs = sorted(_spread(bundler, share, count) or fewest, key=lambda pack: -pack.cost)
        schedule.append([bundler.samples(pack) for pack in packs] + [[] for _ in range(count - len(packs))])
    return schedule


def _cut_cheaply(bundler: Bundler, bundle: Bundle, enough: float) -> list[Bundle]:
    if bundle.tokens <= enough or len(bundle.atoms) == 1:
        return [bundle]
    halves = bundler.halve(bundle)
    if sum(half.tokens for half in halves) > _CHEAP_CUT * bundle.tokens:
        return [bundle]
    return [part for half in halves for part in _cut_cheaply(bundler, half, enough)]


def _share_out(bundler: Bundler, bundles: Sequence[Bundle], ranks: int) -> list[list[Bundle]]:
    """Dividing a bundle repeats its prefix, so do it only where the slowest rank gains by it."""
    best: list[list[Bundle]] = []
    slowest, mean = math.inf, sum(bundle.cost for bundle in bundles) / ranks
    for slack, grain in _LIMITS:
        shares = _trade(_deal(bundler, bundles, ranks, slack, grain * mean))
        if (busiest := max(sum(bundle.cost for bundle in share) for share in shares)) < slowest:
            best, slowest = shares, busiest
        if slowest <= mean * _BALANCED:
            break
    return best


def _deal(bundler: Bundler, bundles: Sequence[Bundle], ranks: int, slack: float, dearest: float) -> list[list[Bundle]]:
    """Give the dearest bundle to the idlest rank, again and again. Halve one that is over either limit."""
    shares: list[list[Bundle]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    waiting = sorted((-bundle.cost, bundle) for bundle in bundles)
    total, busiest = sum(bundle.cost for bundle in bundles), 0.0
    while waiting:
        (_, bundle), (load, rank) = heapq.heappop(waiting), loads[0]
        if len(bundle.atoms) > 1 and bundle.cost > min(max(busiest, slack * total / ranks) - load, dearest):
            for half in (halves := bundler.halve(bundle)):
                heapq.heappush(waiting, (-half.cost, half))
            total += sum(half.cost for half in halves) - bundle.cost
        else:
            shares[rank].append(bundle)
            heapq.heapreplace(loads, (load + bundle.cost, rank))
            busiest = max(busiest, load + bundle.cost)
    return shares


def _trade(shares: list[list[Bundle]]) -> list[list[Bundle]]:
    """Dealing a few bundles to each rank leaves them uneven. Let the slowest swap one for a cheaper, while it gains."""
    loads = [sum(bundle.cost for bundle in share) for share in shares]
    for _ in range(4 * len(shares)):
        if (most := max(loads)) <= _BALANCED * sum(loads) / len(loads):
            break
        slowest = loads.index(most)
        swaps = (
            (min(moved, most - loads[rank] - moved), moved, rank, give, take)
            for give, mine in enumerate(shares[slowest])
            for rank, share in enumerate(shares)
            for take, theirs in enumerate(share)
            if 0 < (moved := mine.cost - theirs.cost) < most - loads[rank]
        )
        if (best := max(swaps, default=None)) is None:
            break
        _, moved, rank, give, take = best
        shares[slowest][give], shares[rank][take] = shares[rank][take], shares[slowest][give]
        loads[slowest], loads[rank] = most - moved, loads[rank] + moved
    return shares


def _spread(bundler: Bundler, bundles: Sequence[Bundle], count: int) -> list[Bundle] | None:
    """Merge bundles into `count` packs of like cost, which keeps pipeline stages and expert ranks in step."""
    members: list[list[Bundle]] = [[] for _ in range(count)]
    loads = [(0.0, number, 0) for number in range(count)]  # in order of cost: a pack's cost, number and tokens
    for bundle in sorted(bundles, key=lambda bundle: -bundle.cost):
        room = bundler.capacity - bundle.tokens
        if (at := next((at for at, (_, _, tokens) in enumerate(loads) if tokens <= room), None)) is None:
            return None
        cost, number, tokens = loads.pop(at)
        insort(loads, (cost + bundle.cost, number, tokens + bundle.tokens))
        members[number].append(bundle)
    packs = [bundler.join(mine) for mine in members if mine]
    return packs if all(pack.tokens <= bundler.capacity for pack in packs) else None
