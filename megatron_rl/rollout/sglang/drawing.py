"""Draw the samples of one prompt from SGLang's streams, over as many requests as interruptions and failures make.

A later request brings the tokens so far as its prompt, so the server computes them again with its current weights.
Each position keeps the routes that it was sampled under.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from megatron_rl.errors import RolloutError
from megatron_rl.progress import counting
from megatron_rl.rollout.base import Completion, Truncation
from megatron_rl.rollout.sglang.completions import fresh_seed, sampling_params
from megatron_rl.rollout.sglang.drafts import Draft
from megatron_rl.rollout.sglang.events import Decode, Events
from megatron_rl.rollout.sglang.link import Interrupted, Link
from megatron_rl.rollout.sglang.server import Refused, Server

_MOST_STOP_STRINGS = 32  # SGLang refuses more
_ROUTE_TRIES = 3


class Weights(NamedTuple):
    """What the servers hold. The version is None before the engine's first update."""

    version: int | None
    adapter: str | None


class _Pace(NamedTuple):
    """Attributes:
    tokens: In each event.
    most_events: Of a server that repeats the whole response in each, so that the cost stays linear in the length.
    """

    tokens: int
    most_events: int


_USUAL, _WATCHFUL = _Pace(256, 8), _Pace(8, 64)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Attributes:
    ending_tokens: Those at which the server stops: `stop_token_ids`, and unless there are none the model's own.
    weights: Raises if the servers cannot generate.
    """

    temperature: float
    truncation: Truncation | None
    stop_token_ids: Sequence[int]
    ending_tokens: Set[int]
    stop: Sequence[str]
    return_routes: bool
    weights: Callable[[], Weights]
    decode: Decode


@dataclass
class _Part:
    """One sample of one request, whose prompt has `start` tokens."""

    draft: Draft
    start: int
    streamed: int = 0
    is_aborted: bool = False
    has_ended: bool = False


class Drawing:
    """An `Ask`. Each call goes on from where the last one ended."""

    def __init__(self, drafts: list[Draft], limit: int, settings: Settings) -> None:
        self._drafts, self._limit, self._settings = drafts, limit, settings
        self._interruptions = 0

    async def __call__(self, link: Link) -> list[Completion]:
        if self._interruptions != link.interruptions:  # a server failed, and the weights of those tokens have gone
            for draft in self._drafts:
                if draft.missing_rows:
                    draft.drop_unrouted()
        self._interruptions = link.interruptions
        while True:
            await _all([self._fetch_routes(link, draft) for draft in self._drafts if draft.missing_rows])
            if not (going := [draft for draft in self._drafts if not draft.is_done]):
                return [draft.completion() for draft in self._drafts]
            if link.is_interrupted:
                raise Interrupted
            kinds = [one for one in going if one.tokens], [one for one in going if not one.tokens]
            await _all([self._stream(link, drafts) for drafts in kinds if drafts])

    async def _stream(self, link: Link, drafts: list[Draft]) -> None:
        if link.is_interrupted:
            return
        settings, first, weights = self._settings, drafts[0], self._settings.weights()
        if first.tokens:  # -1 asks for the routes from each prompt's last token on
            params = [self._params(link.server, 1, draft) for draft in drafts]
            body = {"input_ids": [draft.ids for draft in drafts], "sampling_params": params}
            body |= {"routed_experts_start_len": -1} if settings.return_routes else {}
        else:
            body = {"input_ids": first.ids, "sampling_params": self._params(link.server, len(drafts), first)}
            body |= {"routed_experts_start_len": first.routed}
        body |= {"stream": True, "lora_path": weights.adapter, "return_routed_experts": settings.return_routes}
        body |= {"return_logprob": settings.truncation is None}
        parts = [_Part(draft, len(draft.ids)) for draft in drafts]
        try:
            await link.generate(body, partial(self._read, link, parts, weights))
        except Interrupted:
            if any(part.streamed for part in parts):  # the server took no abort, and so is not asked for routes
                raise

    def _params(self, server: Server, count: int, draft: Draft) -> dict[str, Any]:
        settings, left = self._settings, self._limit - len(draft.tokens)
        params = sampling_params(count, left, settings.temperature, settings.truncation, settings.stop_token_ids)
        # A server that has a tokenizer stops by itself, and wastes no token. The draft's matcher still decides.
        can_stop = not server.facts["skip_tokenizer_init"] and len(settings.stop) <= _MOST_STOP_STRINGS
        params |= {"stop": list(settings.stop), "no_stop_trim": True} if settings.stop and can_stop else {}
        pace = _WATCHFUL if settings.stop and not can_stop else _USUAL
        least = 0 if server.facts["incremental_streaming_output"] else left // pace.most_events
        return params | {"stream_interval": max(pace.tokens, least)} | (fresh_seed() if server.needs_seeds else {})

    async def _read(self, link: Link, parts: list[_Part], weights: Weights, chunks: AsyncIterator[bytes]) -> None:
        server, events, going = link.server, Events(chunks, self._settings.decode), set(range(len(parts)))
        while going and (found := await events.next()) is not None:
            for event in found:
                try:
                    part = parts[index := _checked(server, event).get("index", 0)]
                    self._take_tokens(server, part, event, weights)
                    if event["meta_info"]["finish_reason"]:
                        self._finish(link, part, event["meta_info"])
                except (LookupError, TypeError, AttributeError) as error:
                    raise ValueError(f"{error!r} in {event!r}") from None
                if part.has_ended or part.draft.is_done:
                    going.discard(index)
                # When no sample needs more of this reply, closing the connection aborts them all.
                if going and part.draft.stop_reason and not (part.has_ended or part.is_aborted):
                    part.is_aborted = True
                    await link.abort(event["meta_info"]["id"])
        if going:
            raise RolloutError(f"{server.url} gave {len(parts) - len(going)} responses in place of {len(parts)}.")

    def _take_tokens(self, server: Server, part: _Part, event: dict[str, Any], weights: Weights) -> None:
        meta = event["meta_info"]
        version = _version(server, meta, weights)
        # Only the count says which are new: the last event of a queued request repeats tokens, even if no other does.
        start = 0 if server.facts["incremental_streaming_output"] else part.streamed
        count = meta["completion_tokens"] - part.streamed
        tokens, logprobs = event["output_ids"][start : start + count], None
        if len(tokens) != count:
            raise RolloutError(f"{server.url} streamed {len(tokens)} tokens in place of {count}.")
        if self._settings.truncation is None:
            logprobs, scored = (column[start : start + count] for column in meta["output_token_logprobs"])
            if scored != tokens or None in logprobs or not math.isfinite(sum(logprobs)):
                raise RolloutError(f"{server.url} did not give a finite log-prob for each token that it sampled.")
        part.streamed += count
        # Speculative decoding adds several tokens at once, and an abort leaves those that are past the response's end.
        room = self._limit - len(part.draft.tokens)
        part.draft.extend(tokens[:room], logprobs, version, self._settings.ending_tokens)

    def _finish(self, link: Link, part: _Part, meta: dict[str, Any]) -> None:
        draft, reason, part.has_ended = part.draft, meta["finish_reason"], True
        is_cut, is_stop = reason["type"] == "abort", reason["type"] == "stop"
        at_string = is_stop and reason.get("matched") in self._settings.stop  # which the draft may not agree with
        if part.streamed and not draft.stop_reason:
            if is_stop and not at_string:
                draft.stop_reason = "stop"
            elif reason["type"] == "length" or len(draft.tokens) >= self._limit:
                draft.stop_reason = "length"
        if draft.missing_rows and (meta["routed_experts"].size or not is_cut):
            draft.add_routes(link.server, meta["routed_experts"], part.start + part.streamed - 1)
        if not (draft.stop_reason or (is_cut and link.is_interrupted) or (at_string and part.streamed)):
            raise RolloutError(f"{link.server.url} did not finish a response: {link.server.quote(reason)}.")

    async def _fetch_routes(self, link: Link, draft: Draft) -> None:
        """For tokens whose request was retracted or lost. An update waits for this, so the weights are theirs."""
        server, weights, ids = link.server, self._settings.weights(), draft.ids[:-1]
        body: dict[str, Any] = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}
        body |= {"lora_path": weights.adapter, "return_routed_experts": True, "routed_experts_start_len": draft.routed}
        for _ in range(_ROUTE_TRIES):  # an interruption may end one
            try:
                [reply] = await link.generate(body, self._settings.decode)
            except Interrupted:
                continue
            _version(server, meta := _checked(server, reply)["meta_info"], weights)
            if meta["routed_experts"].size:
                draft.add_routes(server, meta["routed_experts"], len(ids))
                return
        raise RolloutError(f"{server.url} gave no routes for the tokens of a request that was cut short.")


def _checked(server: Server, event: dict[str, Any]) -> dict[str, Any]:
    """A stream has status 200, and brings its errors as events."""
    if "error" in event:
        fault, status = event["error"], event["error"].get("code")
    elif not (status := (fault := event["meta_info"]["finish_reason"] or {}).get("status_code")):
        return event
    status = status if isinstance(status, int) else 500
    raise Refused(f"{server.url} answered /generate with {status}: {server.quote(fault.get('message'))}", status)


def _version(server: Server, meta: dict[str, Any], weights: Weights) -> int:
    version = str(meta["weight_version"])
    if weights.version is not None and version != str(weights.version):
        raise RolloutError(
            f"{server.url} sampled at weight version {server.quote(version)}, not {weights.version}. "
            "It has restarted, or someone else updates it."
        )
    return int(version) if version.isdigit() else 0  # a server starts at "default"


@contextmanager
def counted(asks: list[Drawing]) -> Iterator[None]:
    """Show how far these have got, for the length of a block."""
    drafts = [draft for ask in asks for draft in ask._drafts]
    with (
        counting("responses", lambda: sum(draft.stop_reason is not None for draft in drafts), len(drafts)),
        counting("tokens", lambda: sum(len(draft.tokens) for draft in drafts)),
    ):
        yield


async def _all(coroutines: list[Any]) -> None:
    """An error is raised only when all have ended, so that no draft has two requests at once."""
    for outcome in await asyncio.gather(*coroutines, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
