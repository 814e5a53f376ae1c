"""A served episode's turns, each after the turn that it continues. Every path from a root to a leaf is a sample.

Each sampled token is trained in exactly one sample, after exactly the tokens that the model read. Samples that start
with the same tokens have the same routes there, so that packing computes those positions once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from megatron_rl.rollout.base import Completion
from megatron_rl.sample import Sample, narrow_integers


@dataclass(eq=False)
class Turn:
    """Attributes:
    tokens: What the model read after its parent's last token, and then what it sampled.
    completion: Without its routes.
    routes: From the parent's last token on, and up to the turn's own last token, which has no row yet.
    """

    parent: "Turn | None"
    tokens: np.ndarray
    completion: Completion
    routes: Tensor | None
    is_continued: bool = False

    def path(self) -> "list[Turn]":
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    @property
    def read(self) -> int:
        return len(self.tokens) - len(self.completion.tokens)


@dataclass(frozen=True)
class Branch:
    """Where a turn is about to be taken.

    Attributes:
        read: The prompt's tokens after `parent`.
        response_tokens: How many of the prompt's tokens are in the sample's response.
        known_rows: How many rows of routes earlier turns have fetched. The last of them are `borrowed` from a sibling.
    """

    parent: Turn | None
    read: np.ndarray
    prompt: list[int]
    response_tokens: int
    known_rows: int
    borrowed: list[Tensor]


class TurnTree:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        # Not on the turns, since a cycle would keep their routes in memory until Python's rare full collection.
        self._children: dict[Turn | None, list[Turn]] = {}

    def branch(self, parent: Turn | None, tokens: list[int]) -> Branch:
        path, read = parent.path() if parent else [], np.array(tokens, np.int32)
        prompt = np.concatenate([*(turn.tokens for turn in path), read]).tolist()
        inherited = max(len(prompt) - len(read) - 1, 0)
        shared = [
            # The row of the prompt's last token leads to the first sampled one, and so is always the turn's own.
            sibling.routes[: _common_length(sibling.tokens[:-1], read[:-1]) + bool(parent and len(read))]
            for sibling in self._children.get(parent, ())
            if sibling.routes is not None
        ]
        borrowed = sorted(shared, key=len)[-1:]
        response_tokens = len(prompt) - path[0].read if path else 0
        return Branch(parent, read, prompt, response_tokens, inherited + sum(map(len, borrowed)), borrowed)

    def add(self, branch: Branch, completion: Completion) -> Turn:
        """`completion` has the routes that follow the branch's `known_rows`."""
        routes = completion.routed_experts
        if routes is not None:
            routes = torch.cat([*branch.borrowed, narrow_integers(torch.as_tensor(routes))])
        tokens = np.concatenate([branch.read, np.array(completion.tokens, np.int32)])
        turn = Turn(branch.parent, tokens, replace(completion, routed_experts=None), routes)
        self._children.setdefault(branch.parent, []).append(turn)
        if branch.parent:
            branch.parent.is_continued = True
        self.turns.append(turn)
        return turn

    def samples(self) -> Iterator[Sample]:
        """In the order of their last turns. A turn that several samples hold is trained in the first."""
        trained: set[Turn] = set()
        for leaf in [turn for turn in self.turns if not turn.is_continued]:
            path = leaf.path()
            tokens, end = np.concatenate([turn.tokens for turn in path]), 0
            mask, logprobs, versions = np.zeros(len(tokens), bool), np.zeros(len(tokens), np.float32), []
            for turn in path:
                start, end = end + turn.read, end + len(turn.tokens)
                if turn not in trained:
                    mask[start:end], logprobs[start:end] = True, turn.completion.logprobs
                    versions.append(turn.completion.weight_version)
            trained.update(path)
            first, routes = path[0].read, [turn.routes for turn in path if turn.routes is not None]
            yield Sample(
                prompt=tokens[:first],
                response=tokens[first:],
                loss_mask=mask[first:],
                rollout_logprobs=logprobs[first:],
                routed_experts=torch.cat(routes) if routes else None,
                weight_version=min(versions),
            )


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    count = min(len(one), len(other))
    differences = np.flatnonzero(one[:count] != other[:count])
    return int(differences[0]) if len(differences) else count
