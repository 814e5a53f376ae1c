"""Build a sample turn by turn. What the model sampled is never decoded and encoded again.

Each position keeps the routes of the turn that first computed it, which are those that its log-prob was sampled under.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.rollout.base import Completion, RolloutEngine, Truncation, truncation_option
from megatron_rl.sample import Sample


class Episode:
    """Args:
    max_new_tokens: For the whole response, with what is observed.
    group: The sample's. Episodes of one group go to one replica.
    temperature: Defaults to the engine's.
    stop_token_ids: The default of each turn.
    truncation: Of every turn. The sample then cannot be trained on.
    """

    def __init__(
        self,
        engine: RolloutEngine,
        prompt: Sequence[int],
        *,
        max_new_tokens: int,
        group: int | None = None,
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        return_routes: bool = False,
        truncation: Truncation | None = None,
    ) -> None:
        self._engine, self._prompt, self._limit, self._group = engine, list(map(int, prompt)), max_new_tokens, group
        self._temperature, self._stops, self._return_routes = temperature, stop_token_ids, return_routes
        self._truncation = truncation
        self._tokens: list[int] = []
        self._logprobs: list[float | None] = []  # None where a token was observed
        self._turns: list[Completion] = []  # without their routes
        self._routes: Tensor | None = None  # of all before the model's last token
        self._waiting = 0
        self._caller_says_stopped = False

    @property
    def turns(self) -> tuple[Completion, ...]:
        """The model's turns so far, without their routes."""
        return tuple(self._turns)

    @property
    def is_generating(self) -> bool:
        return self._waiting > 0

    @property
    def has_overflowed(self) -> bool:
        """Whether an observation has used up the tokens that the model would have answered with."""
        return self._logprobs[-1:] == [None] and not self.tokens_left and not self._caller_says_stopped

    @property
    def tokens_left(self) -> int:
        return max(self._limit - len(self._tokens), 0)

    async def generate(
        self, *, max_new_tokens: int | None = None, stop_token_ids: Sequence[int] | None = None
    ) -> Completion:
        """Let the model take a turn, on everything so far."""
        if not self.tokens_left:
            raise InputError(f"The episode has used its {self._limit} tokens. Check tokens_left before each turn.")
        before, prompt, known = len(self._tokens), self._prompt + self._tokens, self._routes
        options: dict[str, Any] = {
            "max_new_tokens": self.tokens_left if max_new_tokens is None else min(max_new_tokens, self.tokens_left),
            "temperature": self._engine.temperature if self._temperature is None else self._temperature,
            "stop_token_ids": self._stops if stop_token_ids is None else stop_token_ids,
            "affinity": self._group,
            **truncation_option(self._truncation),
        }
        self._waiting += 1
        try:
            if known is None or not self._return_routes:
                turn = await self._engine.complete(prompt, return_routes=self._return_routes, **options)
            else:
                turn = await self._engine._complete_with_later_routes(prompt, len(known), **options)
                if turn.routed_experts is not None:
                    turn = replace(turn, routed_experts=torch.cat([torch.as_tensor(known), turn.routed_experts]))
        finally:
            self._waiting -= 1
        if len(self._tokens) != before:
            raise InputError("The episode changed while the model took its turn. Await each turn before the next.")
        self._tokens += turn.tokens
        self._logprobs += turn.logprobs
        self._turns.append(replace(turn, routed_experts=None))
        self._routes = turn.routed_experts
        return turn

    def observe(self, tokens: Sequence[int]) -> None:
        """Add a tool's output or a user's turn. The model reads it, and is not trained on it."""
        if isinstance(tokens, str):
            raise InputError("observe takes token ids. Encode the new text alone, without special tokens.")
        self._tokens += map(int, tokens)
        self._logprobs += [None] * len(tokens)

    def sample(self, **extra: Any) -> Sample:
        """Return all up to the model's last token, under the oldest weight version that took a turn.

        Its `extra` has the keywords, and whether the model `stopped`: its last turn ended on a stop token, and the
        episode has not overflowed.
        """
        if all(logprob is None for logprob in self._logprobs):
            raise InputError("The model has taken no turn in this episode, so there is nothing to train on.")
        end = 1 + max(at for at, logprob in enumerate(self._logprobs) if logprob is not None)
        self._caller_says_stopped = bool(extra.get("stopped"))
        return Sample(
            prompt=self._prompt,
            response=self._tokens[:end],
            loss_mask=[logprob is not None for logprob in self._logprobs[:end]],
            rollout_logprobs=[logprob or 0.0 for logprob in self._logprobs[:end]],
            routed_experts=self._routes,
            weight_version=min(turn.weight_version for turn in self._turns),
            group=self._group,
            extra={"stopped": self._turns[-1].stop_reason == "stop" and not self.has_overflowed, **extra},
        )
