"""Bundles: samples that run in one micro-batch, with the tokens and the cost that its pack has.

What two bundles would share is read from the prefix tree of the whole step. A pack's own tree can differ from that by
a few tokens a sample, so every bundle that is handed out has been counted on its own, and fits the capacity.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from megatron_rl.packing.tree import Reading, Tree, least_between


class Bundle(NamedTuple):
    """Attributes:
    atoms: Ascending. An atom is never divided, and is named by the first place of its samples in the tree.
    """

    atoms: list[int]
    tokens: int
    cost: float


class Bundler:
    """Args:
    sets: The samples of each atom.
    attention_pair: The cost of a query with a key, where that of a token is 1.
    head_token: The further cost of a trained token.
    windows: The further cost of a query with each of its last keys, by how many of those count.
    """

    def __init__(
        self,
        readings: Sequence[Reading],
        sets: Sequence[Sequence[int]],
        share: bool,
        capacity: int,
        attention_pair: float,
        head_token: float,
        windows: Sequence[tuple[int, float]] = (),
    ) -> None:
        self.capacity, self._attention_pair, self._windows = capacity, attention_pair, windows
        running = sorted(index for members in sets for index in members)
        self._tree = Tree([readings[index] for index in running], share)
        self._samples = [running[at] for at in self._tree.order]
        self._depths = np.array(self._tree.shared(range(len(running))), dtype=np.int32)
        self._lengths = [readings[index].length for index in self._samples]
        self._costs = [self._cost(readings[i].length) + head_token * readings[i].targets for i in self._samples]
        place = {index: at for at, index in enumerate(self._samples)}
        self._places = {min(places): places for places in ([place[index] for index in members] for members in sets)}
        self.atoms = [self._count([atom]) for atom in sorted(self._places)]

    def samples(self, bundle: Bundle) -> list[int]:
        return sorted(self._samples[place] for atom in bundle.atoms for place in self._places[atom])

    def join(self, bundles: Sequence[Bundle]) -> Bundle:
        """Return them as one, which may be over the capacity."""
        return bundles[0] if len(bundles) == 1 else self._count(sorted(a for bundle in bundles for a in bundle.atoms))

    def halve(self, bundle: Bundle) -> list[Bundle]:
        """Cut one of several atoms in two, of like cost and with little computed twice."""
        repeated = [self._cost(depth) for depth in least_between(self._depths, bundle.atoms)]
        own = [sum(self._costs[place] for place in self._places[atom]) for atom in bundle.atoms]
        before = list(accumulate((cost - saved for cost, saved in zip(own, repeated, strict=True)), initial=0.0))
        cut = min(
            range(1, len(own)), key=lambda at: max(before[at], before[-1] - before[at] + repeated[at]) + repeated[at]
        )
        return [*self._fit(self._count(bundle.atoms[:cut])), *self._fit(self._count(bundle.atoms[cut:]))]

    def gather(self, bundles: Iterable[Bundle]) -> list[Bundle]:
        """Merge bundles that share a prefix while they fit, from the longest prefixes to the shortest."""
        bundles = sorted(bundles, key=lambda bundle: bundle.atoms[0])
        if not bundles:
            return []
        depths = least_between(self._depths, [bundle.atoms[0] for bundle in bundles])
        forks: list[tuple[int, list[_Bin]]] = [(0, [])]  # on the way to the current bundle, with the bins below each
        for bundle, next_depth in zip(bundles, [*depths[1:], 0], strict=True):
            bins = [(bundle.tokens, [bundle])]
            while forks[-1][0] > next_depth:
                depth, earlier = forks.pop()
                bins = _best_fit(earlier + bins, self.capacity, depth)
            if forks[-1][0] < next_depth:
                forks.append((next_depth, []))
            forks[-1][1].extend(bins)
        return self._close(forks[0][1])

    def squeeze(self, bundles: Iterable[Bundle]) -> list[Bundle]:
        """Merge bundles into few, whether or not they share anything."""
        return self._close(_best_fit([(bundle.tokens, [bundle]) for bundle in bundles], self.capacity, 0))

    def _close(self, bins: list["_Bin"]) -> list[Bundle]:
        return [part for _, members in bins for part in self._fit(self.join(members))]

    def _fit(self, bundle: Bundle) -> list[Bundle]:
        return [bundle] if bundle.tokens <= self.capacity else self.halve(bundle)

    def _count(self, atoms: list[int]) -> Bundle:
        if len(atoms) == 1 and len(self._places[atoms[0]]) == 1:
            return Bundle(atoms, self._lengths[atoms[0]], self._costs[atoms[0]])
        places = sorted([place for atom in atoms for place in self._places[atom]])
        tokens, cost = 0, 0.0
        for place, shared in zip(places, self._tree.shared(places), strict=True):
            tokens, cost = tokens + self._lengths[place] - shared, cost + self._costs[place] - self._cost(shared)
        return Bundle(atoms, tokens, cost)

    def _cost(self, first_tokens: int) -> float:
        cost = first_tokens + self._attention_pair * first_tokens * first_tokens / 2
        for window, pair in self._windows:
            seen = min(window, first_tokens)
            cost += pair * seen * (first_tokens - seen / 2)
        return cost


_Bin = tuple[int, list[Bundle]]  # bundles that are to be joined, after the tokens that they are expected to have


def _best_fit(bins: list[_Bin], capacity: int, shared: int) -> list[_Bin]:
    """Merge bins that have `shared` tokens in common: the longest first, each into the fullest that has room."""
    merged: list[list[Bundle]] = []
    rooms: list[tuple[int, int]] = []
    for tokens, members in sorted(bins, key=lambda one: -one[0]):
        if (at := bisect_left(rooms, (tokens - shared,))) < len(rooms):
            room, number = rooms.pop(at)
            merged[number] += members
            insort(rooms, (room - tokens + shared, number))
        else:
            insort(rooms, (capacity - tokens, len(merged)))
            merged.append(members)
    return [(capacity - room, merged[number]) for room, number in rooms]
