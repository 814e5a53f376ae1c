"""Build samples turn by turn, by hand or from an agent's requests.

What the model sampled is never decoded and encoded again. Each position keeps the routes of the turn that first
computed it, which are those that its log-prob was sampled under.
"""

import traceback
import warnings
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import InputError, RolloutError, WorkerError
from megatron_rl.rollout.base import Completion, RolloutEngine, Truncation, check_count, stop_option, truncation_option
from megatron_rl.rollout.chat.protocol import is_out_of_tokens
from megatron_rl.rollout.chat.record import Record
from megatron_rl.sample import Sample
from megatron_rl.terminal import without_passwords


class Episode:
    """Args:
    max_new_tokens: For the whole response, with what is observed.
    group: The sample's. Episodes of one group go to one replica.
    temperature: Defaults to the engine's.
    stop_token_ids: The default of each turn.
    truncation: Of every turn. The sample then cannot be trained on.
    context_tokens: The most tokens in a served sample, whose prompt is the agent's. Defaults to the length of `prompt`
        plus `max_new_tokens`.
    chat_template_kwargs: The chat template's variables in served requests.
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
        context_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._engine, self._prompt, self._limit, self._group = engine, list(map(int, prompt)), max_new_tokens, group
        self._temperature, self._stops, self._return_routes = temperature, stop_token_ids, return_routes
        self._truncation, self._variables = truncation, chat_template_kwargs or {}
        self._context_tokens = len(self._prompt) + max_new_tokens if context_tokens is None else context_tokens
        self._tokens: list[int] = []
        self._logprobs: list[float | None] = []  # None where a token was observed
        self._turns: list[Completion] = []  # without their routes
        self._routes: Tensor | None = None  # of all before the model's last token
        self._route_buffer: Tensor | None = None
        self._versions: list[int] = []  # of the turns in `_tokens`
        self._served = Record(self._turns)
        self._waiting: list[None] = []  # an entry for each turn under way, from any thread
        self._caller_says_stopped = False

    @property
    def turns(self) -> tuple[Completion, ...]:
        """The model's turns so far, without their routes."""
        return tuple(self._turns)

    @property
    def is_generating(self) -> bool:
        return bool(self._waiting)

    @property
    def has_overflowed(self) -> bool:
        """Whether an observation, or the last served request, has left the model no token to answer with."""
        is_full = self._logprobs[-1:] == [None] and not self.tokens_left
        return (is_full or self._served.is_out_of_tokens) and not self._caller_says_stopped

    @property
    def tokens_left(self) -> int:
        return max(self._limit - len(self._tokens), 0)

    async def generate(
        self,
        *,
        max_new_tokens: int | None = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Completion:
        """Let the model take a turn, on everything so far. It ends on the token that completes a string of `stop`."""
        if not self.tokens_left:
            raise InputError(f"The episode has used its {self._limit} tokens. Check tokens_left before each turn.")
        before, known = len(self._tokens), 0 if self._routes is None else len(self._routes)
        limit = self.tokens_left if max_new_tokens is None else min(max_new_tokens, self.tokens_left)
        turn = await self._complete(self._prompt + self._tokens, known, limit, stop, stop_token_ids)
        if len(self._tokens) != before:
            raise InputError("The episode changed while the model took its turn. Await each turn before the next.")
        self._tokens += turn.tokens
        self._logprobs += turn.logprobs
        self._versions.append(turn.weight_version)
        self._turns.append(replace(turn, routed_experts=None))
        if turn.routed_experts is not None:
            self._add_routes(torch.as_tensor(turn.routed_experts), known)
        return replace(turn, routed_experts=self._routes)

    async def _complete(
        self,
        prompt: list[int],
        known: int,
        limit: int,
        stop: str | Sequence[str] | None,
        stop_token_ids: Sequence[int] | None = None,
    ) -> Completion:
        """The completion's routes lack the first `known` rows."""
        options: dict[str, Any] = {
            "max_new_tokens": limit,
            "temperature": self._engine.temperature if self._temperature is None else self._temperature,
            "stop_token_ids": self._stops if stop_token_ids is None else stop_token_ids,
            "affinity": self._group,
            **truncation_option(self._truncation),
            **stop_option(stop),
        }
        self._waiting.append(None)
        try:
            if known and self._return_routes:
                return await self._engine._complete_with_later_routes(prompt, known, **options)
            return await self._engine.complete(prompt, return_routes=self._return_routes, **options)
        finally:
            self._waiting.pop()

    def _add_routes(self, rows: Tensor, known: int) -> None:
        """The buffer doubles, so that many turns copy the early rows only a few times."""
        end, buffer = known + len(rows), self._route_buffer
        dtype = rows.dtype if buffer is None else torch.promote_types(buffer.dtype, rows.dtype)
        if buffer is None or end > len(buffer) or dtype != buffer.dtype:
            buffer = self._route_buffer = rows.new_empty((2 * end, *rows.shape[1:]), dtype=dtype)
            if self._routes is not None:
                buffer[:known] = self._routes
        buffer[known:end] = rows
        self._routes = buffer[:end]

    @asynccontextmanager
    async def serve(
        self,
        tokenizer: Any,
        *,
        host: str = "127.0.0.1",
        chat_template: str | None = None,
        response_template: dict[str, Any] | None = None,
        max_sampled_tokens: int | None = None,
    ) -> AsyncIterator[str]:
        """Offer OpenAI's `/chat/completions` under the URL that this yields, until the block ends.

        If the block raises once the episode has been cut off, as agents do, the episode goes on after the block. If
        the engine has raised, the block ends with that error, whatever the agent made of it.

        Args:
            chat_template: Jinja, in place of the tokenizer's.
            response_template: transformers' description of a reply, for a syntax of tool calls that is not known.
            max_sampled_tokens: In all served turns together. Defaults to the episode's `max_new_tokens`.
        """
        from megatron_rl.rollout.chat.chat_format import chat_format
        from megatron_rl.rollout.chat.server import serving
        from megatron_rl.rollout.chat.session import Budget, Session

        sampled = self._limit if max_sampled_tokens is None else check_count("max_sampled_tokens", max_sampled_tokens)
        variables = dict(self._variables)
        own_template = variables.pop("chat_template", None)
        session = Session(
            record=self._served,
            chat=chat_format(tokenizer, chat_template or own_template, response_template),
            complete=self._complete,
            budget=Budget(self._context_tokens, self._limit, sampled),
            variables=variables,
            end_tokens=[token for token in (tokenizer.eos_token_id, *(self._stops or ())) if token is not None],
        )
        try:
            with serving(session, host) as base_url:
                yield base_url
        except Exception as error:
            if session.failure or not self._outlasts(error):
                raise
        finally:
            if session.failure:
                raise session.failure

    def _outlasts(self, error: Exception) -> bool:
        """Libraries raise anything at a cut-off reply, and subprocesses just exit, so that is only shown."""
        if not self._served.tree.turns or ExceptionGroup("", [error]).subgroup((RolloutError, WorkerError)):
            return False
        if is_out_of_tokens(error):
            self._served.is_out_of_tokens = True  # a concurrent request may have been answered since
            return True
        if self._has_stopped():
            return False
        frame = traceback.extract_tb(error.__traceback__)[-1]
        what = f"{type(error).__name__} at {frame.filename}, line {frame.lineno}"
        self._served.dropped_error = f"{what}: {without_passwords(str(error)):.1000}"
        warnings.warn(f"A cut-off episode raised {what}, and goes on. See its samples' dropped_error.", stacklevel=1)
        return True

    def observe(self, tokens: Sequence[int]) -> None:
        """Add a tool's output or a user's turn. The model reads it, and is not trained on it."""
        if isinstance(tokens, str):
            raise InputError("observe takes token ids. Encode the new text alone, without special tokens.")
        self._tokens += map(int, tokens)
        self._logprobs += [None] * len(tokens)

    def sample(self, **extra: Any) -> Sample:
        """Return all up to the model's last token, under the oldest weight version that took a turn.

        Its `extra` has the keywords, and whether the model `stopped`: its last turn ended on a stop token or a stop
        string, and the episode has not overflowed.
        """
        first, *others = self.samples(**extra)
        if others:
            raise InputError(f"The agent's requests have made {1 + len(others)} samples. Call episode.samples().")
        return first

    def samples(self, **extra: Any) -> list[Sample]:
        """Like `sample`, with one for each history that the served requests have built, in the order of their ends."""
        if not self._turns:
            refusal = f" Its last request was refused: {self._served.refusal}" if self._served.refusal else ""
            raise InputError(f"The model has taken no turn in this episode, so there is nothing to train on.{refusal}")
        self._caller_says_stopped = bool(extra.get("stopped"))
        with self._served.lock:
            samples = [*self._own_sample(), *self._served.tree.samples()]
        dropped = {"dropped_error": self._served.dropped_error} if self._served.dropped_error else {}
        extra = {"stopped": self._has_stopped(), **dropped, **extra}
        return [one.replace(group=self._group, extra=extra) for one in samples]

    def _own_sample(self) -> Iterator[Sample]:
        """The sample that `generate` and `observe` have built, if any."""
        if self._versions:
            end = 1 + max(at for at, logprob in enumerate(self._logprobs) if logprob is not None)
            yield Sample(
                prompt=self._prompt,
                response=self._tokens[:end],
                loss_mask=[logprob is not None for logprob in self._logprobs[:end]],
                rollout_logprobs=[logprob or 0.0 for logprob in self._logprobs[:end]],
                routed_experts=self._routes,
                weight_version=min(self._versions),
            )

    def _has_stopped(self) -> bool:
        return self._turns[-1].stop_reason == "stop" and not self.has_overflowed
