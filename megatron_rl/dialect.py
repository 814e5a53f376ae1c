"""Give a chat template each message in a form that it reads.

A message stays as it is given wherever the template can write it so. Templates differ in whether they take text
parts, a null content or a call's arguments as JSON text, and in their name for the reasoning. Where a template cannot
take a form, it raises or, worse, writes nothing. So each form is tried once, on a made-up conversation.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MARK = "TheProbeIsHere"
_ASK = {"role": "user", "content": "Question"}
_ARGUMENTS = {"key": _MARK}
_ID = "123456789"  # Mistral's templates insist on nine characters


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in ("text", "input_text") and "text" in part for part in content
    )


class Dialect:
    """Args:
    parse: Reads a call's arguments from text.
    """

    def __init__(self, render: Callable[[list[Message]], str], parse: Callable[[str], Any]) -> None:
        self._render, self._parse = render, parse
        self._takes = cache(self._try)

    def __call__(self, message: Message) -> Message:
        role, content, message = message["role"], message.get("content"), dict(message)
        if is_parts(content):
            if not (content and self._takes("parts", role)):
                message["content"] = "".join(part["text"] for part in content or ())
        elif content is None:
            message["content"] = None if self._takes("null") else ""
        elif not isinstance(content, str) and not self._takes("result"):
            message["content"] = _as_text(content)
        if message.get("tool_calls"):
            message["tool_calls"] = list(map(self._call, message["tool_calls"]))
        given = [key for key in REASONING_KEYS if message.get(key)]
        if given and not any(self._takes("reasoning", key) for key in given):
            name = next((key for key in REASONING_KEYS if self._takes("reasoning", key)), given[0])
            message[name] = message.pop(given[0])
        return message

    def _call(self, call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if isinstance(call.get("function"), dict):
            return call | {"function": self._call(call["function"])}
        arguments = call.get("arguments")
        if isinstance(arguments, str) and not self._takes("text arguments"):
            return call | {"arguments": self._parse(arguments.strip() or "{}")}
        if isinstance(arguments, dict) and not self._takes("object arguments") and self._takes("text arguments"):
            return call | {"arguments": _as_text(arguments)}
        return call

    def _try(self, form: str, name: str = "") -> bool:
        match form:
            case "parts":
                written = self._written(name, [{"type": "text", "text": _MARK}])
                return bool(written) and written == self._written(name, _MARK)
            case "null":
                written = self._written("assistant", None, tool_calls=self._calls())
                return bool(written) and "None" not in written
            case "result":
                return _MARK in self._written("tool", _ARGUMENTS)
            case "reasoning":
                return _MARK in self._written("assistant", "Answer", **{name: _MARK})
            case "object arguments":
                return _MARK in self._called(_ARGUMENTS)
            case _:
                text = _as_text(_ARGUMENTS)
                written, from_object = self._called(text), self._called(_ARGUMENTS).replace(repr(_ARGUMENTS), text)
                return text in written and (written == from_object or _MARK not in from_object)

    def _called(self, arguments: Any) -> str:
        return "".join(self._written("assistant", content, tool_calls=_calls(arguments)) for content in ("", None))

    def _calls(self) -> list[Message]:
        return _calls({"key": "value"} if self._takes("object arguments") else '{"key": "value"}')

    def _written(self, role: str, content: Any, **fields: Any) -> str:
        """Return the text of a conversation that has this message, or none if the template refuses it."""
        messages = [{"role": role, "content": content, **fields}]
        if role == "tool":
            call = self({"role": "assistant", "content": None}) | {"tool_calls": self._calls()}
            messages = [_ASK, call, messages[0] | {"name": "act", "tool_call_id": _ID}]
        elif role != "user":
            messages = [_ASK, *messages] if role == "assistant" else [*messages, _ASK]
        with suppress(Exception):  # a template is a program, and may raise anything
            return self._render(messages)
        return ""


def _calls(arguments: Any) -> list[Message]:
    function = {"name": "act", "arguments": arguments}
    return [{"id": _ID, "type": "function", "function": function, **function}]


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
