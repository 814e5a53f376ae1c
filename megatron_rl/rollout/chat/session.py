"""Answer the chat requests of one `serve` block, and record each turn whose reply is about to be sent.

A request that continues an earlier reply is given that reply's token ids, and only its new messages are tokenized.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatron_rl.dialect import Message
from megatron_rl.rollout.base import Completion
from megatron_rl.rollout.chat.chat_format import ChatFormat
from megatron_rl.rollout.chat.history import Match, Reply
from megatron_rl.rollout.chat.protocol import OUT_OF_TOKENS, Answer, ApiError, ChatRequest
from megatron_rl.rollout.chat.record import Record
from megatron_rl.rollout.chat.tree import Branch

_THREADS = ThreadPoolExecutor(4, "chat-text")  # for templates, tokenizers and parsers, which would stall other episodes
_MOST_CHARACTERS_PER_TOKEN = 100  # on average, where real text has about four


class Budget(NamedTuple):
    """The most tokens in a sample, in a sample's response, and in all turns together."""

    context: int
    response: int
    sampled: int


class Job(NamedTuple):
    """Attributes:
    text: The end of the prompt, or all of it.
    limit: Of each choice's tokens.
    """

    request: ChatRequest
    digest: bytes
    branch: Branch
    text: str
    limit: int


@dataclass(eq=False, kw_only=True)
class Session:
    """Attributes:
    complete: Takes a prompt, how many rows of its routes are known, a limit of tokens, and stop strings.
    variables: For the chat template, unless a request has its own.
    end_tokens: Those with which the model is known to end a turn.
    failure: What the engine raised.
    """

    record: Record
    chat: ChatFormat
    complete: Callable[[list[int], int, int, list[str] | None], Awaitable[Completion]]
    budget: Budget
    variables: Mapping[str, Any]
    end_tokens: Sequence[int]
    failure: Exception | None = None
    _is_closed: bool = False
    _running: "set[asyncio.Task[Answer]]" = field(default_factory=set)

    def __post_init__(self) -> None:
        self._context = copy_context()  # an evaluation's turns draw from a random generator that the context holds

    async def prepare(self, body: bytes) -> Job:
        """Raise an `ApiError` for a request that cannot be answered."""
        self._check_open()
        try:
            return await asyncio.wrap_future(_THREADS.submit(self._prepare, body))
        except ApiError as error:
            self.record.refusal = str(error)
            raise
        except Exception as error:
            raise self._failed(error) from error

    def start(self, job: Job) -> "asyncio.Task[Answer]":
        """Cancel the task if the client leaves, and the turn is not recorded."""
        with self.record.lock:
            self._check_open()
            task = asyncio.create_task(self._answer(job), context=self._context.copy())
            self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def close(self) -> None:
        """From any thread. No turn is recorded after this."""
        with self.record.lock:
            self._is_closed = True
            for task in self._running.copy():
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _check_open(self) -> None:
        if self.failure:
            raise self._failed(self.failure)
        if self._is_closed:
            raise ApiError.no_episode()

    def _failed(self, error: Exception) -> ApiError:
        """The error's text may name the engine's servers, and so is kept for the episode's owner."""
        self.failure = self.failure or error
        return ApiError(f"The episode has failed with a {type(error).__name__}.", status=500)

    def _prepare(self, body: bytes) -> Job:
        request = ChatRequest.read(body)
        messages, variables = [message.plain() for message in request.messages], self._variables(request)
        digest, match = self.record.history.find(messages, variables)
        if match and (continued := self._continue(match, messages, variables)):
            text, branch = continued
        else:
            text = self.chat.prompt(messages, variables)
            branch = self.record.tree.branch(None, self._encode(text))
        if not branch.prompt:
            raise ApiError("The messages encode to no token.", param="messages")
        room = self._room(branch, request.n or 1)
        return Job(
            request, digest, branch, text, min(room, request.max_completion_tokens or request.max_tokens or room)
        )

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        own = request.chat_template_kwargs or {}
        if reserved := sorted(self.chat.reserved_variables.intersection(own)):
            raise ApiError(f"chat_template_kwargs may not set {reserved[0]!r}.", param="chat_template_kwargs")
        if request.tools:
            self.chat.check_takes_tools()
        fields = {"tools": request.tools, "reasoning_effort": request.reasoning_effort}
        return {**self.variables, **own} | {name: value for name, value in fields.items() if value}

    def _continue(self, match: Match, messages: list[Message], variables: dict[str, Any]) -> tuple[str, Branch] | None:
        turn = match.reply.turn
        last = turn.completion.tokens[-1]
        own_end = [last] if match.reply.unsent is None or last in self.end_tokens else []
        ends = [self.chat.decode([token]) for token in (*own_end, *self.end_tokens)]
        if (text := self.chat.following(messages, match.at, variables, [end for end in ends if end])) is None:
            return None
        if own_end and text.lstrip().startswith(ends[0]):
            text = text.lstrip()
        # The end token is encoded with the rest, since some tokenizers mark the start of a text.
        tokens = self._encode(match.addition + text)
        # Llama ends a call with another token than its template does, and expects the result straight after that.
        written = [own_end, [self.chat.eos_token_id]] if "tool_calls" in match.reply.message else [own_end]
        return text, self.record.tree.branch(turn, tokens[len(own_end) :] if tokens[:1] in written else tokens)

    def _room(self, branch: Branch, choices: int) -> int:
        budget, length = self.budget, len(branch.prompt)
        room, reason = min(
            (budget.context - length, f"the messages have {length} tokens, and a sample may have {budget.context}"),
            (
                budget.response - branch.response_tokens,
                f"{branch.response_tokens} tokens follow the first prompt, and max_new_tokens is {budget.response}",
            ),
            (
                (budget.sampled - self.record.sampled) // choices,
                f"the episode has sampled {self.record.sampled} of its {budget.sampled} tokens",
            ),
        )
        if room < 1:
            raise self._out_of_tokens(reason)
        return room

    def _encode(self, text: str) -> list[int]:
        """A tool may print a whole file, and a tokenizer needs over a hundred bytes for each character."""
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * (most := self.budget.context):
            raise self._out_of_tokens(f"the messages have {len(text)} characters, and a sample may have {most} tokens")
        return self.chat.encode(text)

    def _out_of_tokens(self, reason: str) -> ApiError:
        with self.record.lock:
            self._check_open()
            self.record.is_out_of_tokens = True
        return ApiError(f"{OUT_OF_TOKENS}: {reason}.", param="messages", code="context_length_exceeded")

    async def _answer(self, job: Job) -> Answer:
        request, branch = job.request, job.branch
        try:
            async with asyncio.TaskGroup() as group:
                choices = [group.create_task(self._choice(job)) for _ in range(request.n or 1)]
        except ExceptionGroup as errors:
            raise self._failed(errors.exceptions[0]) from errors
        sent, sampled = [], 0
        with self.record.lock:
            self._check_open()
            for completion, message, unsent in (choice.result() for choice in choices):
                turn = self.record.tree.add(branch, completion)
                for at, call in enumerate(message.get("tool_calls", ())):
                    # A template may write the id, so it is no random one. Mistral's insist on nine characters.
                    name = hashlib.sha256(job.digest + f"{len(self.record.turns)} {at}".encode()).hexdigest()[:9]
                    call["id"] = call["id"] or name
                self.record.history.add(job.digest, Reply(turn, message, unsent))
                self.record.turns.append(turn.completion)
                sent.append((message, "tool_calls" if "tool_calls" in message else completion.stop_reason))
                sampled += len(completion.tokens)
            self.record.sampled += sampled
            self.record.is_out_of_tokens = False
        return Answer(request, sent, len(branch.prompt), sampled)

    async def _choice(self, job: Job) -> tuple[Completion, Message, str | None]:
        stop = job.request.stop_strings or None
        completion = await self.complete(job.branch.prompt, job.branch.known_rows, job.limit, stop)
        return completion, *await asyncio.wrap_future(_THREADS.submit(self._read, job, completion))

    def _read(self, job: Job, completion: Completion) -> tuple[Message, str | None]:
        """Return the message, and a `Reply`'s `unsent`."""
        request, text = job.request, self.chat.decode(completion.tokens)
        # A call that is cut off might pass for a whole one with fewer arguments.
        tools = request.tools if request.tool_choice != "none" and completion.stop_reason == "stop" else None
        cut = min((text.index(stop) for stop in request.stop_strings if stop in text), default=len(text))
        if cut < len(text) or completion.stop_reason == "length":
            return self.chat.read(text[:cut], job.text, tools), text[cut:]
        return self.chat.read(self.chat.decode(completion.tokens[:-1]), job.text, tools), None
