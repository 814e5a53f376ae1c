"""Which tokens samples share. The planner and the pack both ask here, so they count alike.

Samples are put in the depth-first order of their prefix tree. One number for each then describes the whole tree: how
many tokens it takes over from the sample before it.
"""

from bisect import bisect, insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.sample import MIN_SEGMENT, Sample


class Reading(NamedTuple):
    """What the model reads of a sample: all before the last trained token, or with `read_all` before the very last.

    Attributes:
        length: The tokens of `prompt` and `response` together.
        targets: How many tokens are trained.
    """

    prompt: np.ndarray
    response: np.ndarray
    routes: np.ndarray | None
    length: int
    targets: int

    @classmethod
    def of(cls, sample: Sample, read_all: bool) -> "Reading":
        prompt, response = sample.prompt.numpy(), sample.response.numpy()
        targets, last = len(response), len(response) - 1
        if sample.loss_mask is not None:
            trained = sample.loss_mask.numpy() != 0
            targets, last = int(np.count_nonzero(trained)), last if read_all else trained.tobytes().rfind(1)
        routes = None if sample.routed_experts is None else sample.routed_experts.numpy()
        response = response[: last if last > 0 else 0]
        return cls(prompt, response, routes, len(prompt) + len(response), targets)


class Tree:
    """The prefix tree of some samples. Two tokens are the same only if they also go to the same experts.

    Attributes:
        order: The samples, depth first. An index into it is a place. Any subset would be put in the same order.
    """

    def __init__(self, readings: Sequence[Reading], share: bool) -> None:
        self._share = share
        self.order, common = _sort(readings) if share else (list(range(len(readings))), [0] * len(readings))
        self._common = np.array(common, dtype=np.int32)
        self._lengths = [readings[index].length for index in self.order]
        self._prompts = [len(readings[index].prompt) for index in self.order]

    def shared(self, places: Sequence[int]) -> list[int]:
        """For a pack of these ascending places, return how many tokens each takes over from the one before."""
        if len(places) < 2 or not self._share:
            return [0] * len(places)
        common, prompts = least_between(self._common, places), [self._prompts[place] for place in places]
        if max(common) < min(MIN_SEGMENT, *prompts):
            return [0] * len(places)
        shared = _whole_prompts(common, prompts)
        forks = [0]
        for at in sorted(range(1, len(places)), key=common.__getitem__):  # from the root down
            if common[at] == self._lengths[places[at - 1]]:  # it only lengthens a segment, and makes no new one
                shared[at] = common[at]
                continue
            right = bisect(forks, at)
            above = max(shared[forks[right - 1]], shared[forks[right]] if right < len(forks) else 0)
            shared[at] = common[at] if common[at] - above >= MIN_SEGMENT else max(above, shared[at])
            forks.insert(right, at)
        return shared


def least_between(depths: np.ndarray, places: Sequence[int]) -> list[int]:
    """From what each place has in common with its neighbour, find what each of these has with the one before it."""
    return [0, *np.minimum.reduceat(depths[1 : places[-1] + 1], places[:-1]).tolist()] if len(places) > 1 else [0]


def _whole_prompts(common: list[int], prompts: list[int]) -> list[int]:
    """Return what each sample must share for equal prompts to be computed once, however short they are."""
    shared = [0] * len(common)
    latest: dict[int, int] = {}  # by length, the last sample whose whole prompt the current one starts with
    lengths: list[int] = []  # its keys, ascending
    for at, prompt in enumerate(prompts):
        while lengths and lengths[-1] > common[at]:
            del latest[lengths.pop()]
        if prompt in latest:
            for between in range(latest[prompt] + 1, at + 1):
                if shared[between] < prompt:
                    shared[between] = prompt
        else:
            insort(lengths, prompt)
        latest[prompt] = at
    return shared


@dataclass(slots=True)
class _Node:
    """The samples below it, of which `sample` is one, agree on `depth` tokens. A leaf is deeper than its sample."""

    depth: int
    sample: int
    children: dict[Any, "_Node"]


def _sort(readings: Sequence[Reading]) -> tuple[list[int], list[int]]:
    """Return the samples in lexical order, and how many tokens each has in common with the one before."""

    def branch(index: int, depth: int) -> Any:
        prompt, response, routes, length, _ = readings[index]
        if depth >= length:  # a branch of its own, before those of all tokens
            token = index - len(readings)
        else:
            token = prompt.item(depth) if depth < len(prompt) else response.item(depth - len(prompt))
        # One type for all samples' routes, whose bytes sort as its numbers do.
        return token if routes is None else (token, routes[depth : depth + 1].astype(">i4").tobytes())

    root = _Node(0, 0, {})
    for index, reading in enumerate(readings):
        # Looking only at the tokens where the tree forks leads to the nearest sample, so one comparison is enough.
        path = [node := root]
        while node.children and (child := node.children.get(branch(index, node.depth))):
            path.append(node := child)
        depth = _common_tokens(reading, readings[node.sample], node.depth)
        while len(path) > 1 and path[-2].depth >= depth:
            path.pop()
        if (node := path[-1]).depth > depth:
            node.children = {branch(node.sample, depth): _Node(node.depth, node.sample, node.children)}
            node.depth = depth
        node.children[branch(index, depth)] = _Node(reading.length + 1, index, {})

    order, common = [], []
    waiting = [(root, 0)] if readings else []
    while waiting:
        node, depth = waiting.pop()
        if node.children:
            *later, first = (node.children[key] for key in sorted(node.children, reverse=True))
            waiting += [*((child, node.depth) for child in later), (first, depth)]
        else:
            order.append(node.sample)
            common.append(depth)
    return order, common


def _common_tokens(one: Reading, other: Reading, most: int) -> int:
    count, most = 0, min(most, one.length, other.length)
    mine, theirs = one.prompt, other.prompt
    while count < most:
        width = min(len(mine), len(theirs), most - count)
        differs = mine[:width] != theirs[:width]
        if differs[first := differs.argmax()]:
            count += int(first)
            break
        count += width
        mine = mine[width:] if width < len(mine) else one.response
        theirs = theirs[width:] if width < len(theirs) else other.response
    if count and one.routes is not None and other.routes is not None:
        differs = one.routes[:count] != other.routes[:count]
        if differs.item(first := differs.argmax()):
            return int(first) * count // differs.size
    return count
