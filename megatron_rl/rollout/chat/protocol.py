"""The requests, replies and errors of OpenAI's `/chat/completions`.

A request's other fields are ignored. Those are mostly sampling options, which would bias training.
"""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator

from megatron_rl.dialect import REASONING_KEYS, Message

OUT_OF_TOKENS = "This model's maximum context length is used up"  # some clients recognize the error by these words


class ApiError(Exception):
    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def no_episode(cls) -> Self:
        return cls("No episode is served at this URL. It may have ended.", status=404)


def is_out_of_tokens(error: BaseException) -> bool:
    """Whether this is a client's exception for our context-length error, or was raised from one."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_out_of_tokens, error.exceptions))
    return OUT_OF_TOKENS in str(error) or (error.__cause__ is not None and is_out_of_tokens(error.__cause__))


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
                raise ValueError(f"only text is supported, not {part!r:.60}")
        return "".join(part["text"] for part in content)

    def plain(self) -> Message:
        """Without empty fields, which a chat template would take as given."""
        calls = [
            {
                "id": call.id or "",
                "type": "function",
                "function": {"name": call.function.name, "arguments": call.function.arguments or "{}"},
            }
            for call in self.tool_calls or ()
        ]
        thoughts = [thought for key in REASONING_KEYS if (thought := vars(self)[key]) and isinstance(thought, str)]
        fields = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": thoughts and thoughts[0],
        }
        role, content = "system" if self.role == "developer" else self.role, self.content or (None if calls else "")
        return {"role": role, "content": content} | {name: value for name, value in fields.items() if value}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    functions: Any = None
    continue_final_message: Any = None
    add_generation_prompt: Any = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"])) or None
            raise ApiError(f"{param or 'The request'}: {first['msg']}.", param=param) from None
        if request.functions:
            raise ApiError("The deprecated `functions` is not supported. Pass `tools`.", param="functions")
        if request.continue_final_message or request.add_generation_prompt is False:
            param = "continue_final_message" if request.continue_final_message else "add_generation_prompt"
            raise ApiError(f"`{param}` is not supported: each reply is a new turn. Use Episode.generate.", param=param)
        return request

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))


@dataclass(frozen=True)
class Answer:
    """Attributes:
    choices: Each one's message and finish reason.
    """

    request: ChatRequest
    choices: Sequence[tuple[Message, str]]
    prompt_tokens: int
    completion_tokens: int

    def whole(self) -> dict[str, Any]:
        choices = [
            {"index": index, "message": message, "logprobs": None, "finish_reason": reason}
            for index, (message, reason) in enumerate(self.choices)
        ]
        return self._head("chat.completion") | {"choices": choices, "usage": self._usage()}

    def events(self) -> Iterator[str]:
        head = self._head("chat.completion.chunk")
        for index, (message, reason) in enumerate(self.choices):
            texts = ("role", "reasoning_content", "content")
            deltas = [{key: message[key]} for key in texts if message.get(key) is not None]
            deltas += [{"tool_calls": [{"index": at, **call}]} for at, call in enumerate(message.get("tool_calls", ()))]
            for delta in [*deltas, {}]:
                choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None if delta else reason}
                yield event(head | {"choices": [choice]})
        if self.request.stream_options and self.request.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _head(self, kind: str) -> dict[str, Any]:
        name, model = f"chatcmpl-{secrets.token_hex(12)}", self.request.model or "policy"
        return {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def _usage(self) -> dict[str, int]:
        read, written = self.prompt_tokens, self.completion_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
