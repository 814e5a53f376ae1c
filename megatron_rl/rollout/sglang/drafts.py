"""A response in the making, which outlives the requests that draw it.

A token is kept once it has been streamed. Its routes come later, with the last event of the request.
"""

import math
from collections.abc import Callable, Set
from typing import Any, Literal

import torch
from torch import Tensor

from megatron_rl.errors import RolloutError
from megatron_rl.rollout.base import Completion, version_fields
from megatron_rl.rollout.sglang.server import Server
from megatron_rl.rollout.stops import StopMatcher


class Draft:
    """Args:
    routes_shape: The model's layers and top k, if routes are wanted.
    known_routes: How many rows of the prompt's routes the caller has.
    """

    def __init__(
        self,
        prompt: list[int],
        new_matcher: Callable[[], StopMatcher],
        routes_shape: tuple[int, int] | None,
        known_routes: int,
    ) -> None:
        self._prompt, self._new_matcher, self._routes_shape = prompt, new_matcher, routes_shape
        self.tokens: list[int] = []
        self.stop_reason: Literal["stop", "length"] | None = None
        self.routed = known_routes  # the first position whose routes are missing
        self._matcher = new_matcher()
        self._logprobs: list[float] = []
        self._versions: list[tuple[int, int]] = []  # at the start of each event
        self._routes: list[Tensor] = []

    @property
    def ids(self) -> list[int]:
        return self._prompt + self.tokens

    @property
    def missing_rows(self) -> int:
        """The last token has no routes, since it has not been through the model."""
        return len(self._prompt) + len(self.tokens) - 1 - self.routed if self._routes_shape and self.tokens else 0

    @property
    def is_done(self) -> bool:
        return self.stop_reason is not None and not self.missing_rows

    def extend(self, tokens: list[int], logprobs: list[float] | None, version: int, ending_tokens: Set[int]) -> None:
        """Add the tokens, up to any that is an ending token or completes a stop string."""
        if self.stop_reason or not tokens:
            return
        if end := next((at + 1 for at, token in enumerate(tokens) if token in ending_tokens), None):
            self.stop_reason, tokens = "stop", tokens[:end]
        if end := self._matcher.feed(tokens):
            self.stop_reason, tokens = "stop", tokens[:end]
        self._versions.append((len(self.tokens), version))
        self.tokens += tokens
        self._logprobs += [math.nan] * len(tokens) if logprobs is None else logprobs[: len(tokens)]

    def add_routes(self, server: Server, flat: Any, end: int) -> None:
        """`flat` has the rows from the first missing one up to position `end`, which may be past a stop string."""
        assert self._routes_shape
        if flat.size != math.prod(shape := (end - self.routed, *self._routes_shape)):
            raise RolloutError(f"{server.url} gave {flat.size} routed experts, for a shape of {list(shape)}.")
        self._routes.append(torch.from_numpy(flat.reshape(shape))[: self.missing_rows])
        self.routed += self.missing_rows

    def drop_unrouted(self) -> None:
        """Go back to the last token whose routes have come."""
        keep = self.routed + 1 - len(self._prompt) if self._routes else 0
        del self.tokens[keep:], self._logprobs[keep:]
        self._versions = [(start, version) for start, version in self._versions if start < keep]
        self.stop_reason, self._matcher = None, self._new_matcher()
        self._matcher.feed(self.tokens)

    def completion(self) -> Completion:
        assert self.stop_reason
        return Completion(
            tokens=self.tokens,
            logprobs=self._logprobs,
            stop_reason=self.stop_reason,
            routed_experts=torch.cat(self._routes) if len(self._routes) > 1 else next(iter(self._routes), None),
            **version_fields(self._versions),
        )
